// The page's entry point, which connects its controls to the other modules.

import { listModels } from "./api.js";
import { closeDrawer, drawList } from "./chat_list.js";
import * as conversation from "./conversation.js";
import { byId, focusPrompt, submitOnEnter } from "./dom.js";
import * as settings from "./settings.js";
import * as store from "./store.js";

async function connect() {
  try {
    settings.offerModels(await listModels());
    byId("error").textContent = "";
    if (byId("key-field").contains(document.activeElement)) focusPrompt();
    byId("key-field").hidden = true;
  } catch (error) {
    byId("error").textContent = error.message;
  }
}

// A message that gets no reply goes back to be edited.
async function send(event) {
  event.preventDefault();
  const prompt = byId("prompt");
  const text = prompt.value;
  if (!text.trim()) return;
  prompt.value = "";
  if (!(await conversation.ask(text))) prompt.value = [text, prompt.value].filter(Boolean).join("\n");
}

function followUrl() {
  conversation.open(location.hash.slice(1));
  drawList();
}

function startChat() {
  location.hash = "";
  byId("error").textContent = "";
  closeDrawer();
  focusPrompt();
}

byId("composer").onsubmit = send;
byId("prompt").onkeydown = submitOnEnter;
byId("stop").onclick = conversation.stop;
byId("new-chat").onclick = startChat;
byId("key").onchange = connect;
byId("probabilities").onchange = ({ target }) => document.body.classList.toggle("probabilities", target.checked);

store.events.addEventListener("change", () => {
  conversation.refresh();
  drawList();
});
addEventListener("hashchange", followUrl);
addEventListener("pagehide", conversation.stop);
addEventListener("beforeunload", (event) => {
  if (store.hasUnsaved() || conversation.isWaiting()) event.preventDefault();
});

followUrl();
connect();
