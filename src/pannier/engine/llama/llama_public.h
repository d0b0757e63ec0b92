/* The part of the public C interface of llama.cpp and mtmd that Pannier uses, with the liberties of ggml_public.h. */

/* llama.cpp: models */

enum llama_load_mode { LLAMA_LOAD_MODE_AUTO = -1, LLAMA_LOAD_MODE_NONE = 0, LLAMA_LOAD_MODE_MMAP = 1 };
enum llama_vocab_type { LLAMA_VOCAB_TYPE_WPM = 3 };
enum llama_model_kv_override_type {
    LLAMA_KV_OVERRIDE_TYPE_INT = 0, LLAMA_KV_OVERRIDE_TYPE_FLOAT = 1, LLAMA_KV_OVERRIDE_TYPE_STR = 3
};

typedef const struct llama_model *model_p;
typedef const struct llama_vocab *vocab_p;
typedef bool (*llama_progress_callback)(float, void *);

struct llama_model_kv_override {
    enum llama_model_kv_override_type tag;
    char key[128];
    union { int64_t val_i64; double val_f64; char val_str[128]; };
};
struct llama_model_tensor_buft_override { const char *pattern; buffer_type_p buft; };
struct llama_model_params {
    device_p *devices;
    const struct llama_model_tensor_buft_override *tensor_buft_overrides;
    int32_t n_gpu_layers, split_mode;
    enum llama_load_mode load_mode;
    int32_t lazy_mode, main_gpu;
    const float *tensor_split;
    llama_progress_callback progress_callback;
    void *progress_callback_user_data;
    const struct llama_model_kv_override *kv_overrides;
    bool vocab_only, check_tensors, use_extra_bufts, no_host, no_alloc, load_mtp;
    void *spare[16];
};
struct llama_model_quantize_params {
    int32_t nthread, ftype;
    enum ggml_type output_tensor_type, token_embedding_type;
    bool allow_requantize, quantize_output_tensor, only_copy, pure, keep_split, dry_run;
    void *imatrix, *kv_overrides, *tt_overrides, *prune_layers;
    size_t max_buf_size;
    void *spare[16];
};

const char *llama_version(void);
void llama_backend_init(void), llama_log_set(ggml_log_callback, void *);
size_t llama_max_devices(void);
struct llama_model_quantize_params llama_model_quantize_default_params(void);
uint32_t llama_model_quantize(const char *, const char *, const struct llama_model_quantize_params *);
struct llama_model_params llama_model_default_params(void);
struct llama_model *llama_model_load_from_splits(const char **, size_t, struct llama_model_params);
void llama_model_free(struct llama_model *);
struct llama_adapter_lora *llama_adapter_lora_init(struct llama_model *, const char *);
int32_t llama_model_n_ctx_train(model_p), llama_model_n_swa(model_p);
int32_t llama_model_n_layer(model_p), llama_model_n_layer_nextn(model_p);
int32_t llama_model_n_embd(model_p), llama_model_n_embd_inp(model_p), llama_model_n_embd_out(model_p);
bool llama_model_is_recurrent(model_p), llama_model_is_hybrid(model_p);
int32_t llama_model_meta_val_str(model_p, const char *, char *, size_t);
const char *llama_model_chat_template(model_p, const char *);

vocab_p llama_model_get_vocab(model_p);
enum llama_vocab_type llama_vocab_type(vocab_p);
int32_t llama_vocab_n_tokens(vocab_p), llama_vocab_bos(vocab_p), llama_vocab_eos(vocab_p), llama_vocab_sep(vocab_p);
int32_t llama_vocab_fim_pre(vocab_p), llama_vocab_fim_suf(vocab_p), llama_vocab_fim_mid(vocab_p);
bool llama_vocab_get_add_bos(vocab_p), llama_vocab_get_add_sep(vocab_p), llama_vocab_is_eog(vocab_p, int32_t);
int32_t llama_tokenize(vocab_p, const char *, int32_t, int32_t *, int32_t, bool, bool);
int32_t llama_token_to_piece(vocab_p, int32_t, char *, int32_t, int32_t, bool);

/* llama.cpp: contexts, batches and the KV cache */

enum llama_pooling_type {
    LLAMA_POOLING_TYPE_UNSPECIFIED = -1, LLAMA_POOLING_TYPE_NONE = 0, LLAMA_POOLING_TYPE_MEAN = 1,
    LLAMA_POOLING_TYPE_CLS = 2, LLAMA_POOLING_TYPE_RANK = 4
};
enum llama_flash_attn_type {
    LLAMA_FLASH_ATTN_TYPE_AUTO = -1, LLAMA_FLASH_ATTN_TYPE_DISABLED = 0, LLAMA_FLASH_ATTN_TYPE_ENABLED = 1
};
enum llama_context_type { LLAMA_CONTEXT_TYPE_MTP = 1 };
enum llama_process_type { LLAMA_PROCESS_TYPE_DECODE = 1 };
#define LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY 1

typedef struct llama_context *context_p;
typedef struct llama_memory_i *memory_p;
typedef struct llama_batch_ext *batch_p;

struct llama_context_params {
    uint32_t n_ctx, n_batch, n_ubatch, n_seq_max, n_rs_seq, n_outputs_max, n_outputs_max_per_seq;
    int32_t n_threads, n_threads_batch, ctx_type, rope_scaling_type, pooling_type, attention_type;
    enum llama_flash_attn_type flash_attn_type;
    float rope_freq_base, rope_freq_scale, yarn_ext_factor, yarn_attn_factor, yarn_beta_fast, yarn_beta_slow;
    uint32_t yarn_orig_ctx;
    void *cb_eval, *cb_eval_user_data;
    enum ggml_type type_k, type_v;
    size_t moe_cache_size;
    float moe_cache_cpu_share;
    void *abort_callback, *abort_callback_data;
    bool embeddings, offload_kqv, no_perf, op_offload, swa_full, kv_unified;
    void *samplers;
    size_t n_samplers;
    context_p ctx_other;
    void *spare[16];
};
struct llama_embd { const float *data; size_t n_rows, n_embd; };

struct llama_context_params llama_context_default_params(void);
context_p llama_init_from_model(struct llama_model *, struct llama_context_params);
void llama_free(context_p), llama_synchronize(context_p), llama_set_n_threads(context_p, int32_t, int32_t);
int32_t llama_set_adapters_lora(context_p, struct llama_adapter_lora **, size_t, float *);
uint32_t llama_n_ctx_seq(const struct llama_context *), llama_n_seq_max(const struct llama_context *);
uint32_t llama_n_ubatch(const struct llama_context *), llama_n_rs_seq(const struct llama_context *);
bool llama_get_causal_attn(const struct llama_context *);
enum llama_pooling_type llama_pooling_type(const struct llama_context *);

batch_p llama_batch_ext_init(context_p);
void llama_batch_ext_free(batch_p), llama_batch_ext_clear(batch_p);
int32_t llama_batch_ext_add_token(batch_p, int32_t, int32_t);
int32_t llama_batch_ext_add_embd(batch_p, int32_t, struct llama_embd);
bool llama_batch_ext_set_embd_state(batch_p, int32_t, struct llama_embd);
bool llama_batch_ext_set_pos(batch_p, int32_t, const int32_t *);
bool llama_batch_ext_set_output_logits(batch_p, int32_t, bool);
int32_t llama_process(context_p, enum llama_process_type, batch_p);
float *llama_get_logits(context_p), *llama_get_embeddings_seq(context_p, int32_t);
void llama_set_embeddings_nextn(context_p, bool, bool);
float *llama_get_embeddings_nextn(context_p);
context_p llama_get_ctx_other(context_p);

memory_p llama_get_memory(const struct llama_context *);
void llama_memory_clear(memory_p, bool), llama_memory_seq_cp(memory_p, int32_t, int32_t, int32_t, int32_t);
bool llama_memory_seq_rm(memory_p, int32_t, int32_t, int32_t);
size_t llama_state_get_size(context_p), llama_state_seq_get_size_ext(context_p, int32_t, uint32_t);
size_t llama_state_get_data(context_p, uint8_t *, size_t), llama_state_set_data(context_p, const uint8_t *, size_t);
size_t llama_state_seq_get_data_ext(context_p, uint8_t *, size_t, int32_t, uint32_t);
size_t llama_state_seq_set_data_ext(context_p, const uint8_t *, size_t, int32_t, uint32_t);

/* llama.cpp: samplers, which may add to its graphs, and what they ask of ggml */

typedef struct llama_sampler *sampler_p;

struct llama_sampler_data { tensor_p logits, probs, sampled, candidates; };
struct llama_sampler_i {
    void *name, *accept, *apply, *reset, *clone, *free;
    bool (*backend_init)(sampler_p, buffer_type_p, uint32_t);
    void *backend_accept;
    void (*backend_apply)(sampler_p, struct ggml_context *, struct ggml_cgraph *, struct llama_sampler_data *);
    void *backend_set_input;
    void (*backend_reset)(sampler_p);
    void *copy_state;
    void *spare[16];
};
struct llama_sampler_chain_params { bool no_perf; };

sampler_p llama_sampler_init(struct llama_sampler_i *, void *);
struct llama_sampler_chain_params llama_sampler_chain_default_params(void);
sampler_p llama_sampler_chain_init(struct llama_sampler_chain_params);
void llama_sampler_chain_add(sampler_p, sampler_p), llama_sampler_free(sampler_p);
bool llama_set_sampler(context_p, int32_t, sampler_p);

tensor_p ggml_top_k(struct ggml_context *, tensor_p, int);
tensor_p ggml_get_rows(struct ggml_context *, tensor_p, tensor_p);
tensor_p ggml_reshape_3d(struct ggml_context *, tensor_p, int64_t, int64_t, int64_t);
void ggml_set_output(tensor_p), ggml_build_forward_expand(struct ggml_cgraph *, tensor_p);
void ggml_backend_tensor_get(const struct ggml_tensor *, void *, size_t, size_t);

/* mtmd: projectors */

enum mtmd_input_chunk_type { MTMD_INPUT_CHUNK_TYPE_TEXT = 0 };

typedef struct mtmd_context *projector_p;
typedef const struct mtmd_input_chunk *chunk_p;

struct mtmd_context_params {
    bool use_gpu;
    device_p device;
    bool print_timings;
    int n_threads;
    const char *image_marker, *media_marker;
    enum llama_flash_attn_type flash_attn_type;
    bool warmup;
    int image_min_tokens, image_max_tokens;
    void *cb_eval, *cb_eval_user_data;
    int32_t batch_max_tokens;
    llama_progress_callback progress_callback;
    void *progress_callback_user_data;
    void *spare[16];
};
struct mtmd_input_text { const char *text; size_t text_len; bool add_special, parse_special; };
struct mtmd_caps { bool inp_vision, inp_audio, gen_audio; };

void mtmd_helper_log_set(ggml_log_callback, void *);
const char *mtmd_default_marker(void);
struct mtmd_context_params mtmd_context_params_default(void);
projector_p mtmd_init_from_file(const char *, model_p, struct mtmd_context_params);
void mtmd_free(projector_p), mtmd_bitmap_free(struct mtmd_bitmap *), mtmd_input_chunks_free(struct mtmd_input_chunks *);
bool mtmd_decode_use_non_causal(const struct mtmd_context *, chunk_p);
struct mtmd_bitmap *mtmd_bitmap_init(uint32_t, uint32_t, const unsigned char *);
struct mtmd_bitmap *mtmd_bitmap_init_from_audio(size_t, const float *);
struct mtmd_caps mtmd_get_cap_from_file(const char *);
bool mtmd_support_vision(const struct mtmd_context *), mtmd_support_audio(const struct mtmd_context *);
int mtmd_get_audio_sample_rate(const struct mtmd_context *);
struct mtmd_input_chunks *mtmd_input_chunks_init(void);
int32_t mtmd_tokenize(const struct mtmd_context *, struct mtmd_input_chunks *, const struct mtmd_input_text *,
                      const struct mtmd_bitmap *const *, size_t);
size_t mtmd_input_chunks_size(const struct mtmd_input_chunks *), mtmd_input_chunk_get_n_tokens(chunk_p);
chunk_p mtmd_input_chunks_get(const struct mtmd_input_chunks *, size_t);
enum mtmd_input_chunk_type mtmd_input_chunk_get_type(chunk_p);
const int32_t *mtmd_input_chunk_get_tokens_text(chunk_p, size_t *);
int32_t mtmd_input_chunk_get_n_pos(chunk_p), mtmd_encode_chunk(projector_p, chunk_p);
float *mtmd_get_output_embd(projector_p);
int32_t mtmd_helper_decode_image_chunk(projector_p, context_p, chunk_p, float *, int32_t, int32_t, int32_t, int32_t *,
                                       int32_t (*)(const struct mtmd_helper_embd_batch *, void *), void *);
