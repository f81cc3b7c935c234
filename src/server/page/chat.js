// A client of the server's own API. Text reaches the page only as text nodes, and the page's content security
// policy makes the browser refuse to parse any string as HTML.

const ALTERNATIVES = 5;
const ENDINGS = { length: "reached the length limit", stopped: "stopped" };

const byId = (id) => document.getElementById(id);

let conversation = [];
let underWay = null; // The AbortController of the reply that is being written.

function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status !== 401) throw new Error((await response.json()).error.message);
  byId("key-field").hidden = false;
  throw new Error(key ? "The API key is wrong." : "Enter the server's API key.");
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply was complete.");
    const parts = (rest + value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      yield JSON.parse(part.slice("data: ".length));
    }
  }
}

function showCandidates(chosen) {
  const listed = chosen.top_logprobs.some(({ token }) => token === chosen.token);
  const rows = [...chosen.top_logprobs, ...(listed ? [] : [chosen])].map(({ token, logprob }) => {
    const meter = element("meter");
    meter.value = Math.exp(logprob);
    return element("div", token === chosen.token ? "candidate chosen" : "candidate",
      element("code", "", JSON.stringify(token)), meter, element("span", "", `${(100 * meter.value).toFixed(1)}%`));
  });
  byId("candidates").replaceChildren(...rows);
}

// A text completion's choice, as a chat's.
function asChat({ text, logprobs, finish_reason }) {
  const content = logprobs.tokens.map((token, i) => ({
    token,
    logprob: logprobs.token_logprobs[i],
    top_logprobs: Object.entries(logprobs.top_logprobs[i])
      .map(([token, logprob]) => ({ token, logprob }))
      .sort((a, b) => b.logprob - a.logprob),
  }));
  return { delta: { content: text }, logprobs: { content }, finish_reason };
}

// A token may be part of a character, which the API spells as "bytes:\xf0\x9f".
function bytesOf(token) {
  if (!token.startsWith("bytes:\\x")) return new TextEncoder().encode(token);
  return Uint8Array.from(token.split("\\x").slice(1), (hex) => parseInt(hex, 16));
}

// One reply, shown as text or as tokens.
class Reply {
  #reasoning = element("details", "", element("summary", "", "Reasoning"));
  #content = element("div", "content");
  #tokens = element("div", "tokens");
  #footer = element("footer", "", "Reading the prompt…");
  #decoder = new TextDecoder();
  #asked = performance.now();
  #first = 0;
  #latest = 0;
  node = element("article", "assistant", this.#reasoning, this.#content, this.#tokens, this.#footer);

  constructor() {
    this.#reasoning.hidden = true;
    this.#reasoning.open = true;
  }

  get begun() { return this.#first > 0; }
  get text() { return this.#content.textContent; }

  add({ delta, logprobs, finish_reason }) {
    this.#latest = performance.now();
    this.#first ||= this.#latest;
    if (delta.reasoning) {
      this.#reasoning.hidden = false;
      this.#reasoning.append(delta.reasoning);
    }
    this.#content.append(delta.content ?? "");
    for (const entry of logprobs.content) {
      const span = element("span", "", this.#decoder.decode(bytesOf(entry.token), { stream: true }));
      span.style.setProperty("--surprise", 1 - Math.exp(entry.logprob));
      span.onpointerenter = () => showCandidates(entry);
      this.#tokens.append(span);
    }
    this.describe(finish_reason);
  }

  describe(ending) {
    const count = this.#tokens.childElementCount;
    const seconds = (this.#latest - this.#first) / 1000;
    this.#footer.textContent = [
      `${count} ${count === 1 ? "token" : "tokens"}`,
      seconds > 0 && `${((count - 1) / seconds).toFixed(1)} tokens/s`,
      `first after ${Math.round(this.#first - this.#asked)} ms`,
      ENDINGS[ending],
    ].filter(Boolean).join(" · ");
  }
}

// The path and the body that ask for a reply.
function requestFor(text, chatting) {
  const filled = [...new FormData(byId("sampling"))].filter(([, value]) => value !== "");
  const settings = { stream: true, ...Object.fromEntries(filled.map(([name, value]) => [name, Number(value)])) };
  if (!chatting) return ["v1/completions", { ...settings, prompt: text, logprobs: ALTERNATIVES }];
  const system = byId("system").value.trim();
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...conversation, { role: "user", content: text }];
  return ["v1/chat/completions", { ...settings, messages, logprobs: true, top_logprobs: ALTERNATIVES }];
}

// Keeps the end of the transcript in view, unless the reader has scrolled away from it.
function following(change) {
  const transcript = byId("transcript");
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

function setUnderWay(controller) {
  underWay = controller;
  byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
}

async function send(text) {
  const chatting = byId("mode").value === "chat";
  const turns = conversation; // "New chat" may replace it meanwhile.
  const [path, body] = requestFor(text, chatting);
  const question = element("article", "user", text);
  const reply = new Reply();
  byId("error").textContent = "";
  byId("prompt").value = "";
  byId("transcript").append(question, reply.node);
  reply.node.scrollIntoView({ block: "nearest" });
  setUnderWay(new AbortController());
  try {
    const response = await call(path, { method: "POST", body: JSON.stringify(body), signal: underWay.signal });
    for await (const { choices: [choice] } of events(response)) {
      following(() => reply.add(chatting ? choice : asChat(choice)));
    }
  } catch (error) {
    if (!underWay.signal.aborted) byId("error").textContent = error.message;
    if (reply.begun) reply.describe("stopped");
  }
  setUnderWay(null);

  if (!reply.begun) { // The message goes back to be edited.
    question.remove();
    reply.node.remove();
    byId("prompt").value ||= text;
  } else if (chatting) {
    turns.push({ role: "user", content: text }, { role: "assistant", content: reply.text });
  }
}

async function connect() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = model.id;
    byId("error").textContent = "";
    if (!model.has_chat_template) byId("mode").value = "text";
  } catch (error) {
    byId("error").textContent = error.message;
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = byId("prompt").value;
  if (text.trim() && !underWay && byId("sampling").reportValidity()) send(text);
};
byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => underWay?.abort();
byId("clear").onclick = () => {
  underWay?.abort();
  conversation = [];
  byId("transcript").replaceChildren();
};
byId("probabilities").onchange = ({ target }) => document.body.classList.toggle("probabilities", target.checked);
byId("key").onchange = connect;
connect();
