// One message and its reply, as the transcript shows them.

import { button, copy, element, submitOnEnter } from "./dom.js";
import { parseMarkdown } from "./markdown.js";
import { TokensView } from "./tokens.js";
import { patch, tree } from "./tree.js";

const ENDINGS = { length: "reached the length limit", stopped: "stopped" };

function describe({ model, tokens, drafted, waitMs, writeMs, ending }) {
  return [
    model,
    `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
    writeMs > 0 && `${((1000 * (tokens - 1)) / writeMs).toFixed(1)} tokens/s`,
    drafted > 0 && `${Math.round((100 * drafted) / tokens)}% from drafts`,
    `first after ${waitMs} ms`,
    ENDINGS[ending],
  ].filter(Boolean).join(" · ");
}

// A continuation is not Markdown: its every character is of interest.
const parsePlain = (text) => [tree("p", [text])];

class Prose {
  #shown = [];
  #text = "";
  #growing = false;

  constructor(className, parse) {
    this.node = element("div", { className: `prose ${className}` });
    this.parse = parse;
  }

  show(text, growing) {
    if (text === this.#text && growing === this.#growing) return;
    const blocks = this.parse(text, growing);
    patch(this.node, this.#shown, blocks);
    [this.#shown, this.#text, this.#growing] = [blocks, text, growing];
  }
}

function copyButton(textOf) {
  return button("Copy", "copy", ({ target }) => copy(textOf(), target));
}

function editor(text, submit, cancel) {
  const field = element("textarea", { value: text, rows: 3, ariaLabel: "Message", onkeydown: submitOnEnter });
  const onsubmit = (event) => {
    event.preventDefault();
    if (field.value.trim()) submit(field.value);
  };
  const onkeydown = ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing) cancel();
  };
  return element("form", { className: "editor", onsubmit, onkeydown }, field,
    element("div", { className: "actions" },
      element("small", {}, "Sending replaces everything below."),
      button("Cancel", "cancel", cancel),
      element("button", { className: "primary" }, "Send")));
}

// The editor stays open after it is sent, so the new text is still there if the request fails.
function questionView(text, resend) {
  const edit = button("Edit", "edit", () => {
    const form = editor(text, resend, () => {
      form.replaceWith(view);
      edit.focus();
    });
    view.replaceWith(form);
    form.elements[0].focus();
  });
  const view = element("article", { className: "question", ariaLabel: "Your message" },
    element("div", { className: "user" }, text),
    element("div", { className: "actions" }, copyButton(() => text), edit));
  return view;
}

export class TurnView {
  #turn;
  #content;
  #thoughts = new Prose("thoughts", parseMarkdown);
  #summary = element("summary");
  #reasoning = element("details", {}, this.#summary, this.#thoughts.node);
  #figures = element("small", { className: "figures" });
  tokens = new TokensView();

  // `resend` asks for a new reply to a message in this one's place.
  constructor(turn, resend) {
    this.#turn = turn;
    this.#content = new Prose("content", turn.mode === "text" ? parsePlain : parseMarkdown);
    const actions = element("div", { className: "actions" },
      copyButton(() => turn.content), button("Regenerate", "regenerate", () => resend(turn.question)), this.#figures);
    this.reply = element("article", { className: "reply", ariaLabel: "Reply" },
      this.#reasoning, this.#content.node, this.tokens.node, actions);
    this.node = element("div", { className: "turn" }, questionView(turn.question, resend), this.reply);
    this.draw();
  }

  get spoken() {
    return this.#content.node.innerText || this.#figures.textContent;
  }

  draw() {
    const { reasoning, content, ending, tokens } = this.#turn;
    const thinking = !ending && !content;
    this.reply.ariaBusy = String(!ending);
    this.#reasoning.hidden = !reasoning;
    this.#summary.textContent = thinking ? "Reasoning…" : "Reasoning";
    this.#thoughts.show(reasoning, thinking);
    this.#content.show(content, !ending);
    this.#figures.textContent = tokens > 0 || ending ? describe(this.#turn) : "Reading the prompt…";
  }
}
