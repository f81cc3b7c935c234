// Tonic's runtime, for C99 and for anything that can call C. The Python package tonic_lm is built on it.
//
// Requests and results are JSON in UTF-8, and a member that is null counts as absent. A result lasts until
// the same thread's next call. A call that fails returns NULL, and tonic_lm_last_error says why. Any thread
// may call, and calls on one model take turns.

#ifndef TONIC_LM_H
#define TONIC_LM_H

#ifdef __cplusplus
extern "C" {
#endif

// It changes whenever a request or a result that was valid comes to mean something else.
#define TONIC_LM_ABI_VERSION 1

int tonic_lm_abi_version(void);
const char* tonic_lm_last_error(void);

typedef struct tonic_lm_model tonic_lm_model;

// {"model", "device", "dtype", "threads", "seq_len"}. With "settings", an object of `tonic train`'s settings
// as texts, the model can be trained, and "checkpoint" may name a folder of tonic_lm_save's to go on from.
tonic_lm_model* tonic_lm_open(const char* options);
void tonic_lm_close(tonic_lm_model* model);

// {"text", "add_special_tokens"}, or {"chat"} with the body of a request for a chat completion -> [id]
const char* tonic_lm_encode(tonic_lm_model* model, const char* request);

// {"ids", "skip_special_tokens"} -> text
const char* tonic_lm_decode(tonic_lm_model* model, const char* request);

// {"prompts": [[id]], "max_tokens", "temperature", "top_p", "top_k", "seed", "stop_ids"}
//     -> [{"ids", "logprobs", "text", "truncated"}]
const char* tonic_lm_generate(tonic_lm_model* model, const char* request);

// {"sequences": [[id]]} -> [[the log-probability of each token after the first]]
const char* tonic_lm_score(tonic_lm_model* model, const char* request);

// The same, with "weights" in the shape of its result. It adds the gradient of the sum of -weight x
// log-probability.
const char* tonic_lm_accumulate(tonic_lm_model* model, const char* request);

// {"lr"} -> the gradient's norm, or null if it was not finite and the step was skipped
const char* tonic_lm_step(tonic_lm_model* model, const char* request);

// {"folder"} -> null
const char* tonic_lm_save(tonic_lm_model* model, const char* request);

// Both are called on the thread that trains, and either may be NULL if it is not needed.
typedef struct tonic_lm_callbacks {
  void* context;

  // Gets an array of what a reward command would read, and writes a value for each. It returns zero, or else
  // the run saves and fails.
  int (*reward)(void* context, int function, const char* replies, double* values);

  // Asked after each step. Unless it returns zero, the run saves and stops.
  int (*should_stop)(void* context);
} tonic_lm_callbacks;

// A whole run, as `tonic train` with its flags as members: {"model", "config", "teacher", "chat_template",
// "chat_template_kwargs", "output_dir", "device", "dtype", "threads", "settings"}, the lists {"data",
// "eval_data", "columns", "reward", "reward_command"}, and how many "reward_functions" there are.
//     -> {"steps", "stopped", "held_out_loss", "held_out_reward"}
const char* tonic_lm_train(const char* options, const tonic_lm_callbacks* callbacks);

#ifdef __cplusplus
}
#endif

#endif
