// A client of the server's own API. The key stays in its field, and is stored nowhere.

import { byId } from "./dom.js";

const ALTERNATIVES = 5;

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("key-field").hidden = false;
    throw new Error(key ? "The API key is wrong." : "Enter the server's API key.");
  }
  const body = await response.json().catch(() => null); // A proxy's errors are not JSON.
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the reply was complete.");
    const parts = (rest + value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function* choices(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal });
  for await (const event of events(response)) yield* event.choices;
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

// Yields the pieces of a reply: { content, reasoning, tokens, ending }. A token is an entry of a chat's logprobs.
export async function* answer(messages, parameters, signal) {
  const body = { ...parameters, messages, logprobs: true, top_logprobs: ALTERNATIVES };
  for await (const { delta, logprobs, finish_reason } of choices("v1/chat/completions", body, signal)) {
    yield { content: delta.content, reasoning: delta.reasoning, tokens: logprobs?.content ?? [], ending: finish_reason };
  }
}

// Likewise, for the continuation of a text.
export async function* complete(prompt, parameters, signal) {
  const body = { ...parameters, prompt, logprobs: ALTERNATIVES };
  for await (const { text, logprobs, finish_reason } of choices("v1/completions", body, signal)) {
    const tokens = (logprobs?.tokens ?? []).map((token, i) => ({
      token,
      logprob: logprobs.token_logprobs[i],
      top_logprobs: Object.entries(logprobs.top_logprobs[i])
        .map(([token, logprob]) => ({ token, logprob }))
        .sort((a, b) => b.logprob - a.logprob),
    }));
    yield { content: text, tokens, ending: finish_reason };
  }
}
