// The chats, in localStorage. Each has its own key, so tabs that write different chats cannot undo each other.
// Nothing is ever overwritten that this tab has not read, and nothing is dropped to make room.
//
// "tonic.chat.ID": { version, updated, settings: { NAME: text }, turns: [turn] }
// turn:            { question, mode, model, reasoning, content, ending, tokens, drafted, waitMs, writeMs }

const PREFIX = "tonic.chat.";
const VERSION = 1;

let saved = new Map(); // By id.
let unreadable = 0;
const unsaved = new Set();
const storedText = new WeakMap(); // Of a chat, when this tab last read or wrote it.

// Fires "change" after any tab has changed the chats. A chat that another tab changed is then a new object.
export const events = new EventTarget();

// crypto.randomUUID is missing on plain http.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const create = () => ({ id: newId(), settings: {}, turns: [] });
export const list = () => [...new Set([...unsaved, ...saved.values()])].sort((a, b) => b.updated - a.updated);
export const find = (id) => list().find((chat) => chat.id === id);
export const hasUnsaved = () => unsaved.size > 0;

export function problems() {
  return [
    unsaved.size > 0 && "The browser's storage is full or turned off, so new messages will be lost when this tab closes. " +
      "Delete a chat to make room.",
    unreadable > 0 && `Not shown, but kept: ${unreadable} saved ${unreadable === 1 ? "chat" : "chats"} ` +
      "that a later version of Tonic wrote or that this one cannot read.",
  ].filter(Boolean);
}

function parse(id, text) {
  try {
    const { version, updated, settings, turns } = JSON.parse(text);
    const isTurn = (turn) => [turn.question, turn.reasoning, turn.content].every((field) => typeof field === "string");
    if (version !== VERSION || turns.length === 0 || !turns.every(isTurn)) return null;
    const chat = { id, updated, settings: { ...settings }, turns };
    storedText.set(chat, text);
    return chat;
  } catch {
    return null;
  }
}

function storedEntries() {
  try {
    return Object.entries(localStorage).filter(([key]) => key.startsWith(PREFIX));
  } catch {
    return []; // The browser denies storage. The first write reports that.
  }
}

function read() {
  const entries = storedEntries().map(([key, text]) => {
    const id = key.slice(PREFIX.length);
    return [id, storedText.get(saved.get(id)) === text ? saved.get(id) : parse(id, text)];
  });
  saved = new Map(entries.filter(([, chat]) => chat));
  unreadable = entries.length - saved.size;
}

// If another tab has changed the chat meanwhile, this one takes a new id, and both are kept.
function write(chat) {
  const { updated, settings, turns } = chat;
  const text = JSON.stringify({ version: VERSION, updated, settings, turns });
  try {
    const found = localStorage.getItem(PREFIX + chat.id);
    if (found !== null && found !== storedText.get(chat)) chat.id = newId();
    localStorage.setItem(PREFIX + chat.id, text);
  } catch {
    return; // It stays unsaved, and is tried again at the next change.
  }
  storedText.set(chat, text);
  saved.set(chat.id, chat);
  unsaved.delete(chat);
}

function synchronize() {
  unsaved.forEach(write);
  read();
  events.dispatchEvent(new Event("change"));
}

export function save(chat) {
  unsaved.add(chat);
  synchronize();
}

export function remove(chat) {
  unsaved.delete(chat);
  if (storedText.has(chat)) localStorage.removeItem(PREFIX + chat.id);
  synchronize();
}

addEventListener("storage", synchronize);
addEventListener("pageshow", synchronize); // A page in the back-forward cache misses storage events.
read();
