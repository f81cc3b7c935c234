// A reply as tokens that are shaded by how unlikely they were, and the alternatives to the one that is pointed at.

import { byId, element } from "./dom.js";

const STEPS = { ArrowLeft: "previousSibling", ArrowRight: "nextSibling" };

// A token may be part of a character, which the API spells as "bytes:\xf0\x9f".
function bytesOf(token) {
  if (!token.startsWith("bytes:\\x")) return new TextEncoder().encode(token);
  return Uint8Array.from(token.split("\\x").slice(1), (hex) => parseInt(hex, 16));
}

function showCandidates(chosen) {
  const listed = chosen.top_logprobs.some(({ token }) => token === chosen.token);
  const rows = [...chosen.top_logprobs, ...(listed ? [] : [chosen])].map(({ token, logprob }) => {
    const value = Math.exp(logprob);
    return element("div", { className: token === chosen.token ? "candidate chosen" : "candidate" },
      element("code", {}, JSON.stringify(token)),
      element("meter", { value, ariaHidden: "true" }),
      element("span", {}, `${(100 * value).toFixed(1)}%`));
  });
  byId("candidates").replaceChildren(...rows);
}

export class TokensView {
  #decoder = new TextDecoder();
  #entries = new Map(); // By span.
  #current = null;
  node = element("div", {
    className: "tokens",
    tabIndex: 0,
    role: "group",
    ariaLabel: "Tokens. The left and right arrows move through them.",
    onpointerover: ({ target }) => this.#inspect(target),
    onkeydown: (event) => this.#step(event),
  });

  add(entry) {
    const span = element("span", {}, this.#decoder.decode(bytesOf(entry.token), { stream: true }));
    span.style.setProperty("--surprise", 1 - Math.exp(entry.logprob));
    this.#entries.set(span, entry);
    this.node.append(span);
  }

  #inspect(span) {
    if (!this.#entries.has(span)) return;
    this.#current?.classList.remove("current");
    this.#current = span;
    span.classList.add("current");
    showCandidates(this.#entries.get(span));
  }

  #step(event) {
    if (!STEPS[event.key]) return;
    event.preventDefault();
    this.#inspect(this.#current ? this.#current[STEPS[event.key]] : this.node.firstChild);
    this.#current.scrollIntoView({ block: "nearest" });
  }
}
