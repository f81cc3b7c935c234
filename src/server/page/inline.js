// The Markdown inside a block: code, emphasis and links. HTML stays text. One pass, in time linear in the text.

import { tree } from "./tree.js";

const MAX_OPENERS = 16;
const PROTOCOLS = ["http:", "https:", "mailto:"];

// Brackets and backslashes cannot be escaped, so that LaTeX such as \[ a \\ b \] is shown as it was written.
const TOKEN = new RegExp([
  /\\(?<escaped>[*_~`|#<>!.+-])/,
  /(?<ticks>`+)/,
  /(?<run>\*+|_+|~+)/,
  /!?\[(?<label>[^[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\)){0,2048})(?: "[^"\n]*")?\)/,
  /<(?<bracketed>(?:https?|mailto):[^\s<>]+)>/,
  /(?<bare>\bhttps?:\/\/(?:[^\s<>()`*"]|\([^\s()]*\)){1,2048}(?<![.,:;!?'_~\]]))/,
].map(({ source }) => source).join("|"), "g");

const UNFINISHED_MARK = /(?:[*_~`]{1,3}|\\)$/;
const UNFINISHED_LINK = /!?\[([^[\]]*)\]\([^\s)]{0,2048}$/;

function allowedUrl(target) {
  try {
    const url = new URL(target);
    return PROTOCOLS.includes(url.protocol) ? url.href : null;
  } catch {
    return null;
  }
}

// An image is a link too, so it is never fetched. Any other target is shown as the `source` that it came from.
function link(target, label, source) {
  const href = allowedUrl(target);
  return href ? tree("a", label, { href, title: href, target: "_blank", rel: "noopener noreferrer" }) : source;
}

// A link inside a label would take the click to another place than the link around it.
function unlinked(part) {
  if (typeof part === "string") return part;
  return part.tag === "a" ? part.children : tree(part.tag, part.children.flatMap(unlinked));
}

function code(text) {
  const padded = text.startsWith(" ") && text.endsWith(" ") && text.trim();
  return tree("code", [padded ? text.slice(1, -1) : text]);
}

// Gives a function that finds the next run of exactly so many backticks, or null. It never searches in vain.
function tickFinder(text) {
  const last = new Map(Array.from(text.matchAll(/`+/g), (run) => [run[0].length, run.index]));
  const runs = /`+/g;
  return (length, from) => {
    if (!(last.get(length) >= from)) return null;
    runs.lastIndex = from;
    for (;;) {
      const run = runs.exec(text);
      if (run[0].length === length) return run.index;
    }
  };
}

// The parts read so far. A run that may open emphasis is a part of its own, and stays text unless it is closed.
class Parts {
  list = [];
  #openers = []; // Indices into the list.

  // Unlike in CommonMark, no run opens inside a word, so that 2*3*4 and x**2 + y**2 keep their stars.
  addRun(run, before = " ", after = " ") {
    const isMark = run[0] === "~" ? run.length === 2 : run.length <= 3;
    const word = run[0] === "_" ? /[\p{L}\p{N}]/u : /[a-z\d]/i;
    const opens = isMark && /\S/.test(after) && !word.test(before);
    const closes = isMark && /\S/.test(before) && !(run[0] === "_" && word.test(after));
    // A run that could do either, like the second in **a (*b*)**, closes only its like.
    const fits = (at) => (opens && run.length < 3 ? this.list[at] === run : this.list[at][0] === run[0]);
    for (let depth; closes && run && (depth = this.#openers.findLastIndex(fits)) >= 0; ) {
      run = run.slice(this.#close(depth, run.length));
    }
    if (run && opens && this.#openers.length < MAX_OPENERS) this.#openers.push(this.list.length);
    this.list.push(run);
  }

  closeAll() {
    while (this.#openers.length) this.#close(this.#openers.length - 1, 2);
  }

  // Wraps what follows an opener, and returns how many of the `available` closing marks that took.
  #close(depth, available) {
    const at = this.#openers[depth];
    const opener = this.list[at];
    const used = Math.min(2, opener.length, available);
    const tag = opener[0] === "~" ? "del" : used === 2 ? "strong" : "em";
    this.list.push(tree(tag, this.list.splice(at + 1)));
    this.list[at] = opener.slice(used);
    this.#openers.length = this.list[at] ? depth + 1 : depth;
    return used;
  }
}

// Text that is still `growing` is read as if all that it has opened were closed at its end.
export function parseInline(text, growing = false) {
  if (growing) text = text.replace(UNFINISHED_MARK, "").replace(UNFINISHED_LINK, "$1");
  const parts = new Parts();
  let findTicks;
  let at = 0;
  for (let match; (TOKEN.lastIndex = at), (match = TOKEN.exec(text)); ) {
    const { 0: source, index, groups: { escaped, ticks, run, label, target, bracketed, bare } } = match;
    parts.list.push(text.slice(at, index));
    at = index + source.length;
    if (escaped) {
      parts.list.push(escaped);
    } else if (run) {
      parts.addRun(run, text[index - 1], text[at]);
    } else if (ticks) {
      findTicks ??= tickFinder(text);
      const end = findTicks(ticks.length, at) ?? (growing ? text.length : null);
      parts.list.push(end === null ? ticks : code(text.slice(at, end)));
      if (end !== null) at = end + ticks.length;
    } else {
      const url = target ?? bracketed ?? bare;
      parts.list.push(link(url, label ? parseInline(label).flatMap(unlinked) : [url], source));
    }
  }
  parts.list.push(text.slice(at));
  if (growing) parts.closeAll();
  return parts.list;
}
