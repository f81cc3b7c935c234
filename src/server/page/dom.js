// What every part of the page needs from the browser. Text reaches the page only as text nodes, and the content
// security policy makes the browser refuse to parse any string as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, className, onclick) {
  return element("button", { type: "button", className: `quiet ${className}`, onclick }, label);
}

// Says something to screen readers alone.
export function announce(text) {
  byId("announcer").replaceChildren(element("p", {}, text));
}

// A touch screen would cover the reply with its keyboard.
export function focusPrompt() {
  if (!matchMedia("(pointer: coarse)").matches) byId("prompt").focus();
}

export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

function copyBySelecting(text) {
  const field = element("textarea", { className: "unseen", readOnly: true, value: text });
  const focused = document.activeElement;
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused.focus({ preventScroll: true });
  return copied;
}

// Shows the outcome on the button. Browsers have no navigator.clipboard on plain http, except on loopback.
export async function copy(text, pressed) {
  const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false) || copyBySelecting(text);
  pressed.textContent = copied ? "Copied" : "Could not copy";
  announce(pressed.textContent);
  setTimeout(() => (pressed.textContent = "Copy"), 1500);
}
