// Markdown's blocks. Each reader takes the place of its first line, and gives a tree and the place after it.
// A line is read a few times at each depth of nesting, and the depth is bounded, so the time is linear in the text.

import { copy } from "./dom.js";
import { parseInline } from "./inline.js";
import { tree } from "./tree.js";

const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;
const TAB = 4;

const FENCE = /^\s*(?:(`{3,})([^`]*)|(~{3,})(.*))$/s;
const HEADING = /^ {0,3}(#{1,6})\s(.*)/s;
const UNDERLINE = /^ {0,3}(?:=+|-{2,})\s*$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,200}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^\s*(?<marker>[-*+]|(?<number>\d{1,9})[.)])(?:\s|$)/;
const ALIGNMENT = /^(:?)-+(:?)$/;
const ONLY_MARKS = /^[\s#>*+=_`~|:-]*(?:\d{1,9}[.)]? ?)?$/;

const isBlank = (line) => line.trim() === "";

function indentOf(line) {
  let columns = 0;
  for (let i = 0; line[i] === " " || line[i] === "\t"; ++i) columns += line[i] === " " ? 1 : TAB;
  return columns;
}

function dedented(line, columns) {
  let i = 0;
  for (; columns > 0 && (line[i] === " " || line[i] === "\t"); ++i) columns -= line[i] === " " ? 1 : TAB;
  return line.slice(i);
}

// Removes the indentation that the lines share, up to a limit.
function unindented(lines, limit) {
  const shared = lines.reduce((least, line) => (isBlank(line) ? least : Math.min(least, indentOf(line))), limit);
  return lines.map((line) => dedented(line, shared));
}

// The place of the first line from `at` on that does not belong.
function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) ++at;
  return at;
}

// Likewise, for lines that are indented so far, with any blank ones between them.
function endOfIndented(lines, at, columns) {
  let end = endOf(lines, at, (line) => isBlank(line) || indentOf(line) >= columns);
  while (end > at && isBlank(lines[end - 1])) --end;
  return end;
}

function copyCode({ target }) {
  copy(target.closest("figure").querySelector("code").textContent, target);
}

function codeBlock(lines, indent, language = "") {
  const copyButton = tree("button", ["Copy"], { type: "button", className: "quiet", onclick: copyCode });
  const code = tree("code", [unindented(lines, indent).join("\n")]);
  return tree("figure", [tree("figcaption", [tree("span", [language]), copyButton]), tree("pre", [code], { tabIndex: 0 })]);
}

// The page's own title is the only h1.
const heading = (level, parts) => tree(`h${Math.min(level + 1, 6)}`, parts);

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.replaceAll("\\|", "|"));
}

class Blocks {
  // Only the last line can be `growing`.
  constructor(lines, growing, depth = 0) {
    Object.assign(this, { lines, growing, depth });
  }

  all() {
    const blocks = [];
    for (let at = 0, block; (at = endOf(this.lines, at, isBlank)) < this.lines.length; blocks.push(block)) {
      const otherwise = indentOf(this.lines[at]) >= TAB ? this.#indentedCode : this.#paragraph;
      [block, at] = (this.#readerAt(at) ?? otherwise).call(this, at);
    }
    return blocks;
  }

  // These blocks also end a paragraph.
  #readerAt(at) {
    const line = this.lines[at];
    if (FENCE.test(line)) return this.#fence;
    if (HEADING.test(line)) return this.#heading;
    if (RULE.test(line)) return this.#rule;
    if (this.depth < MAX_DEPTH && QUOTE.test(line)) return this.#quote;
    if (this.depth < MAX_DEPTH && ITEM.test(line)) return this.#list;
    return this.#alignments(at) && this.#table;
  }

  #growsAt(end) {
    return this.growing && end === this.lines.length;
  }

  #nested(lines, end) {
    return new Blocks(lines, this.#growsAt(end), this.depth + 1).all();
  }

  #paragraph(at) {
    const end = endOf(this.lines, at + 1, (line, i) => !isBlank(line) && !UNDERLINE.test(line) && !this.#readerAt(i));
    const parts = parseInline(this.lines.slice(at, end).join("\n").trim(), this.#growsAt(end));
    const next = this.lines[end] ?? "";
    return UNDERLINE.test(next) ? [heading(next.includes("=") ? 1 : 2, parts), end + 1] : [tree("p", parts), end];
  }

  #heading(at) {
    const [, marks, text] = HEADING.exec(this.lines[at]);
    return [heading(marks.length, parseInline(text.trim().replace(/ #{1,6}$/, ""), this.#growsAt(at + 1))), at + 1];
  }

  #rule(at) {
    return [tree("hr"), at + 1];
  }

  #indentedCode(at) {
    const end = endOfIndented(this.lines, at, TAB);
    return [codeBlock(this.lines.slice(at, end), TAB), end];
  }

  #fence(at) {
    const [fence, info] = FENCE.exec(this.lines[at]).slice(1).filter((group) => group !== undefined);
    const indent = indentOf(this.lines[at]);
    const closes = (line) => indentOf(line) < indent + TAB && /^\s*(`+|~+)\s*$/.test(line) && line.includes(fence);
    const end = endOf(this.lines, at + 1, (line) => !closes(line));
    return [codeBlock(this.lines.slice(at + 1, end), indent, info.trim()), end + 1];
  }

  #quote(at) {
    const end = endOf(this.lines, at, (line) => QUOTE.test(line));
    const lines = this.lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
    return [tree("blockquote", this.#nested(lines, end)), end];
  }

  // Models often indent by two spaces under "1. ", so that is enough to belong to any item.
  #list(at) {
    const { marker, number } = ITEM.exec(this.lines[at]).groups;
    const items = [];
    for (let match; (match = ITEM.exec(this.lines[at] ?? "")) && !RULE.test(this.lines[at]); ) {
      if (match.groups.marker.at(-1) !== marker.at(-1)) break;
      const indent = indentOf(this.lines[at]);
      const end = endOfIndented(this.lines, at + 1, indent + 2);
      const first = this.lines[at].slice(match[0].length).trimStart();
      const rest = unindented(this.lines.slice(at + 1, end), indent + match.groups.marker.length + 1);
      items.push(tree("li", this.#nested([first, ...rest], end)));
      at = endOf(this.lines, end, isBlank);
    }
    return [number ? tree("ol", items, { start: Number(number) }) : tree("ul", items), at];
  }

  // Of the columns, if a table starts here. A header is believed until the line under it has arrived.
  #alignments(at) {
    if (!this.lines[at].includes("|")) return null;
    const header = cellsOf(this.lines[at]);
    if (header.length === 0 || header.length > MAX_COLUMNS) return null;
    if (this.#growsAt(at + 1) && this.lines[at].startsWith("|")) return header.map(() => "left");
    const marks = cellsOf(this.lines[at + 1] ?? "").map((cell) => ALIGNMENT.exec(cell.trim()));
    if (marks.length !== header.length || marks.includes(null)) return null;
    return marks.map(([, left, right]) => (!right ? "left" : left ? "center" : "right"));
  }

  // A row's surplus cells go into its last column, so that no text is dropped.
  #table(at) {
    const alignments = this.#alignments(at);
    const row = (tag, i) => {
      const cells = cellsOf(this.lines[i]);
      if (cells.length > alignments.length) cells.push(cells.splice(alignments.length - 1).join("|"));
      return tree("tr", cells.map((cell, column) => {
        const growing = this.#growsAt(i + 1) && column === cells.length - 1;
        return tree(tag, parseInline(cell.trim(), growing), { className: alignments[column] });
      }));
    };
    const end = endOf(this.lines, at + 2, (line) => line.includes("|"));
    const body = this.lines.slice(at + 2, end).map((_, i) => row("td", at + 2 + i));
    const table = tree("table", [tree("thead", [row("th", at)]), tree("tbody", body)]);
    return [tree("div", [table], { className: "table", tabIndex: 0 }), end];
  }
}

// While the text is `growing`, a last line that is only marks is held back until it is clear what they mean.
export function parseMarkdown(text, growing = false) {
  const lines = text.split(/\r?\n/);
  if (lines.at(-1) === "" || (growing && ONLY_MARKS.test(lines.at(-1)))) lines.pop();
  return new Blocks(lines, growing).all();
}
