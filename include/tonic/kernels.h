// Tonic's kernels, for C99 and for anything that can call C. docs/kernels.md has an example.
//
// Activations are f32, f16 or bf16, one dtype to a call, and are computed in f32. d_x is the gradient of x.
// The gradients of activations are written. Those of parameters are f32 and are added to. Outputs must not
// overlap each other or the inputs. Every result repeats to the bit, at any number of threads.
//
// On a GPU a call only enqueues work on the caller's stream. It never waits or allocates, so a graph can
// capture it. For that reason it cannot refuse a bad index (in starts, positions or targets) as the CPU does:
// the results that depend on one are NaN, and no other memory is touched.

#ifndef TONIC_KERNELS_H
#define TONIC_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum tonic_status {
  TONIC_OK = 0,
  TONIC_NEEDS_WORKSPACE = 1,  // Nothing ran. See tonic_call.
  TONIC_INVALID = 2,          // Nothing ran, and tonic_last_error says why.
  TONIC_FAILED = 3            // The system refused memory, threads or a launch.
} tonic_status;

typedef enum tonic_dtype {
  TONIC_F32 = 0,
  TONIC_F16 = 1,
  TONIC_BF16 = 2,
  TONIC_I32 = 3,
  TONIC_U8 = 4
} tonic_dtype;

typedef enum tonic_device_kind { TONIC_CPU = 0, TONIC_CUDA = 1, TONIC_HIP = 2 } tonic_device_kind;

#define TONIC_MAX_RANK 4

// A tensor that the caller owns. One of rank zero stands for an optional operand that is absent. A view
// that the kernel cannot take where it is, as docs/kernels.md lists, is copied through the workspace.
typedef struct tonic_view {
  void* data;
  int32_t dtype;   // A tonic_dtype.
  int32_t device;  // A tonic_device_kind.
  int32_t rank;
  int64_t sizes[TONIC_MAX_RANK];
  int64_t strides[TONIC_MAX_RANK];  // In elements.
} tonic_view;

// Any thread may use a device. Its calls run one at a time.
typedef struct tonic_device tonic_device;

// On the CPU, zero `threads` means one for each core. The other kinds ignore it and open the thread's current
// GPU, which must also be current in each call.
tonic_status tonic_open(tonic_device_kind kind, int32_t threads, tonic_device** device);
void tonic_close(tonic_device* device);

// Of this thread's last call that failed. It names the op and what it received.
const char* tonic_last_error(void);

// Where a kernel runs. Kernels allocate no device memory: a call whose workspace is null or too small sets
// workspace_bytes to what it needs and returns TONIC_NEEDS_WORKSPACE, which is also how to ask.
typedef struct tonic_call {
  tonic_device* device;
  void* stream;  // A cudaStream_t or hipStream_t. The CPU ignores it, and has finished when the call returns.
  void* workspace;  // In the device's memory, at any alignment.
  size_t workspace_bytes;
} tonic_call;

// A sequence's last query has the position of its last key. A query that sees no key gives zeros.
typedef struct tonic_attention_args {
  tonic_view q;       // [batch, queries, heads, dim]
  tonic_view k;       // [batch, keys, a divisor of heads, dim]
  tonic_view v;       // Like k.
  tonic_view starts;  // Optional i32 [sequences + 1], from 0 to queries: cuts a batch of one into sequences.
  tonic_view key_mask;  // Optional u8 [batch, keys]: zero hides a key, which may then hold anything.
  tonic_view sinks;     // Optional [heads]: a further logit in each softmax's denominator.
  tonic_view out;       // Like q.
  tonic_view log_sums;  // f32 [batch, queries, heads]
  float scale;
  int32_t window;  // Unless zero, a query sees only keys that are nearer than this.
  bool causal;
} tonic_attention_args;

tonic_status tonic_flash_attention(tonic_call* where, const tonic_attention_args* args);

// `args` are those of the forward call, with its results. d_sinks is optional.
tonic_status tonic_flash_attention_grad(tonic_call* where, const tonic_attention_args* args, tonic_view d_out,
                                        tonic_view d_q, tonic_view d_k, tonic_view d_v, tonic_view d_sinks);

// Along the last axis, as are the norms. A row that is all minus infinity gives zeros.
tonic_status tonic_softmax(tonic_call* where, tonic_view x, tonic_view out);
tonic_status tonic_softmax_grad(tonic_call* where, tonic_view d_out, tonic_view out, tonic_view d_x);

// An RMS norm, or if `centered` a layer norm. weight and bias are optional, and d_weight comes with weight.
tonic_status tonic_norm(tonic_call* where, tonic_view x, tonic_view weight, tonic_view bias, float eps,
                        bool centered, tonic_view out);
tonic_status tonic_norm_grad(tonic_call* where, tonic_view d_out, tonic_view x, tonic_view weight, float eps,
                             bool centered, tonic_view d_x, tonic_view d_weight, tonic_view d_bias);

// Rotates x [batch, length, heads, dim]. cos and sin are f32 [length, dim / 2] or [batch, length, dim / 2],
// or with i32 positions [batch, length], a table [any, dim / 2] that those index. Element i pairs with i +
// dim / 2, or if `interleaved` with its neighbour. The gradient is the inverse rotation.
tonic_status tonic_rope(tonic_call* where, tonic_view x, tonic_view cos, tonic_view sin, tonic_view positions,
                        bool interleaved, bool inverse, tonic_view out);

// With g = min(gate, limit):  g * sigmoid(slope * g) * (clamp(up, -limit, limit) + shift)
typedef struct tonic_glu_shape {
  float slope;  // Plain SwiGLU is {1, INFINITY, 0}.
  float limit;
  float shift;
} tonic_glu_shape;

tonic_status tonic_swiglu(tonic_call* where, tonic_view gate, tonic_view up, tonic_glu_shape shape,
                          tonic_view out);
tonic_status tonic_swiglu_grad(tonic_call* where, tonic_view d_out, tonic_view gate, tonic_view up,
                               tonic_glu_shape shape, tonic_view d_gate, tonic_view d_up);

// logprobs[t] = ln softmax(weight x[t])[targets[t]], or zero if the target is negative. x is [tokens, width],
// weight is [classes, width], targets are i32 and logprobs are f32. Only a chunk of the logits exists at a
// time.
//
// d_x and d_weight are optional. They are gradients of -sum(logprobs) * gradient_scale, which is f32 [1].
tonic_status tonic_linear_cross_entropy(tonic_call* where, tonic_view x, tonic_view weight,
                                        tonic_view targets, tonic_view logprobs, tonic_view gradient_scale,
                                        tonic_view d_x, tonic_view d_weight);

#ifdef __cplusplus
}
#endif

#endif
