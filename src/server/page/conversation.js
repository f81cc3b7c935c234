// The open chat: its transcript, and the one reply that may be under way. The URL's fragment is its id.

import * as api from "./api.js";
import { announce, byId, focusPrompt } from "./dom.js";
import * as settings from "./settings.js";
import * as store from "./store.js";
import { TurnView } from "./turn.js";

const transcript = byId("transcript");
const views = new WeakMap(); // By turn. They hold the tokens' probabilities, which are too large to store.
let chat = store.create();
let underWay = null; // { turn, controller }

const hasBegun = (turn) => turn.tokens > 0 || Boolean(turn.ending);

export const openChat = () => chat;
export const isWaiting = () => underWay !== null && !hasBegun(underWay.turn);
export const stop = () => underWay?.controller.abort();

function show(turns) {
  turns.forEach((turn, index) => {
    if (!views.has(turn)) views.set(turn, new TurnView(turn, (question) => ask(question, index)));
  });
  transcript.replaceChildren(...turns.map((turn) => views.get(turn).node));
  transcript.scrollTop = transcript.scrollHeight;
}

// An unknown id opens a new chat, which keeps the settings on show.
export function open(id) {
  stop();
  chat = store.find(id) ?? store.create();
  if (location.hash && chat.turns.length === 0) history.replaceState(null, "", "#");
  settings.restore(chat.settings);
  show(chat.turns);
}

// Catches up with a change to the store, unless that would disturb a reply or an edit.
export function refresh() {
  if (underWay || transcript.querySelector(".editor")) return;
  if (chat.turns.length > 0 && store.find(chat.id) !== chat) open(chat.id);
}

// Keeps the end of the transcript in view, unless the reader has scrolled away from it.
function drawFollowing(view) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  view.draw();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

// Gives a function that asks for `work` to be done soon. However slow that gets, it takes a fifth of the time at most.
function paced(work) {
  let pause = 0;
  let timer = null;
  const run = () => {
    const start = performance.now();
    timer = null;
    work();
    pause = Math.max(30, 4 * (performance.now() - start));
  };
  return () => (timer ??= setTimeout(run, pause));
}

// A continuation sees only its own text, and is no part of a chat's history.
function request(earlier, question, chosen, signal) {
  const parameters = settings.parametersOf(chosen);
  if (chosen.mode === "text") return api.complete(question, parameters, signal);
  const system = chosen.system.trim();
  const past = earlier.filter(({ mode }) => mode === "chat")
    .flatMap((turn) => [{ role: "user", content: turn.question }, { role: "assistant", content: turn.content }]);
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...past, { role: "user", content: question }];
  return api.answer(messages, parameters, signal);
}

async function receive(turn, pieces, signal) {
  const view = views.get(turn);
  const redraw = paced(() => drawFollowing(view));
  const asked = performance.now();
  for await (const { content, reasoning, tokens, ending, drafted } of pieces) {
    signal.throwIfAborted();
    if (drafted !== undefined) {
      turn.drafted = drafted;
      redraw();
      continue;
    }
    const elapsed = Math.round(performance.now() - asked);
    if (turn.tokens === 0) turn.waitMs = elapsed;
    turn.writeMs = elapsed - turn.waitMs;
    turn.content += content ?? "";
    turn.reasoning += reasoning ?? "";
    turn.tokens += tokens.length;
    turn.ending = ending;
    for (const token of tokens) view.tokens.add(token);
    redraw();
  }
}

function setUnderWay(reply) {
  if (reply || document.activeElement === byId("stop")) focusPrompt(); // The button that was pressed is about to go.
  underWay = reply;
  document.body.classList.toggle("busy", reply !== null);
}

function keep(turns, chosen) {
  const turn = turns.at(-1);
  turn.ending ??= "stopped";
  drawFollowing(views.get(turn));
  announce(views.get(turn).spoken);

  const { id } = Object.assign(chat, { turns, settings: chosen, updated: Date.now() });
  store.save(chat);
  if (chat.id !== id) byId("notice").textContent = "Another tab changed this chat, so both versions are now in the list.";
  if (location.hash === `#${id}`) history.replaceState(null, "", `#${chat.id}`);
}

// Puts a message and its reply in the place of the turns from `index` on. Resolves to false, with the chat as it
// was, if no reply began.
export async function ask(question, index = chat.turns.length) {
  if (underWay || !settings.validate()) return false;
  const chosen = settings.current();
  const earlier = chat.turns.slice(0, index);
  const turn = { question, mode: chosen.mode, model: chosen.model, reasoning: "", content: "", tokens: 0 };
  const controller = new AbortController();
  const { signal } = controller;

  // Every reply ends by an abort, which runs this at once. So a page that is closing still saves what it has.
  signal.onabort = () => {
    setUnderWay(null);
    if (hasBegun(turn)) keep([...earlier, turn], chosen);
    else show(chat.turns);
  };
  byId("error").textContent = byId("notice").textContent = "";
  history.replaceState(null, "", `#${chat.id}`);
  setUnderWay({ turn, controller });
  show([...earlier, turn]);
  try {
    await receive(turn, request(earlier, question, chosen, signal), signal);
  } catch (error) {
    if (!signal.aborted) byId("error").textContent = error.message;
  }
  controller.abort();
  return hasBegun(turn);
}
