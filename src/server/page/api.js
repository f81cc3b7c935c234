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

async function* pieces(path, body, signal, pieceOf) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true, include_draft_usage: true } };
  const response = await call(path, { method: "POST", body: JSON.stringify(streamed), signal });
  for await (const { choices, usage } of events(response)) {
    yield* choices.map(pieceOf);
    if (usage) yield { drafted: usage.completion_tokens_details?.accepted_prediction_tokens ?? 0 };
  }
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

// Yields the pieces of a reply: { content, reasoning, tokens, ending }, and last { drafted }.
// A token is an entry of a chat's logprobs.
export function answer(messages, parameters, signal) {
  const body = { ...parameters, messages, logprobs: true, top_logprobs: ALTERNATIVES };
  return pieces("v1/chat/completions", body, signal, ({ delta, logprobs, finish_reason }) => (
    { content: delta.content, reasoning: delta.reasoning, tokens: logprobs?.content ?? [], ending: finish_reason }
  ));
}

// Likewise, for the continuation of a text.
export function complete(prompt, parameters, signal) {
  const body = { ...parameters, prompt, logprobs: ALTERNATIVES };
  return pieces("v1/completions", body, signal, ({ text, logprobs, finish_reason }) => {
    const tokens = (logprobs?.tokens ?? []).map((token, i) => ({
      token,
      logprob: logprobs.token_logprobs[i],
      top_logprobs: Object.entries(logprobs.top_logprobs[i])
        .map(([token, logprob]) => ({ token, logprob }))
        .sort((a, b) => b.logprob - a.logprob),
    }));
    return { content: text, tokens, ending: finish_reason };
  });
}
