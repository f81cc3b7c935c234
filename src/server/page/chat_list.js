// The list of chats, newest first. Each is a link, so the Back button works and a chat can be opened in another tab.

import * as conversation from "./conversation.js";
import { button, byId, element } from "./dom.js";
import * as store from "./store.js";

const TITLE_LENGTH = 60;

const titleOf = (chat) => chat.turns[0].question.trim().slice(0, TITLE_LENGTH).toWellFormed().replace(/\s+/g, " ");

export function closeDrawer() {
  byId("chats").togglePopover(false);
}

function remove(chat) {
  if (chat.id === conversation.openChat().id) conversation.open();
  store.remove(chat);
  const undo = button("Undo", "undo", () => {
    store.save(chat);
    byId("notice").replaceChildren();
    location.hash = chat.id;
  });
  byId("notice").replaceChildren(`Deleted “${titleOf(chat)}”. `, undo);
  closeDrawer();
  undo.focus();
}

function entry(chat) {
  const title = titleOf(chat);
  const ariaCurrent = chat.id === conversation.openChat().id ? "page" : null;
  const link = element("a", { href: `#${chat.id}`, title, ariaCurrent, onclick: closeDrawer }, title);
  const deleter = button("×", "delete", () => remove(chat));
  deleter.title = deleter.ariaLabel = `Delete “${title}”`;
  return element("li", {}, link, deleter);
}

export function drawList() {
  const list = byId("chat-list");
  const focused = list.contains(document.activeElement) && document.activeElement.hash;
  list.replaceChildren(...store.list().map(entry));
  [...list.querySelectorAll("a")].find(({ hash }) => hash === focused)?.focus();

  // Setting the same text again would have it read out again.
  const problems = store.problems().join(" ");
  if (byId("storage").textContent !== problems) byId("storage").textContent = problems;
}
