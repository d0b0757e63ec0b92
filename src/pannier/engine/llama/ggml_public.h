/* The part of the public C interface of ggml that Pannier uses, for cffi.
 *
 * tests/engine/test_declarations.py compiles this against the real headers. It allows some liberties: an enum lists
 * only some of its values; in a struct, `void *` or `uintptr_t` stands for any pointer and `int32_t` for any enum; and
 * `spare` is room for fields that a later version appends, which then keep their defaults.
 */

/* ggml: tensors and graphs */

enum ggml_type { GGML_TYPE_F32 = 0, GGML_TYPE_F16 = 1, GGML_TYPE_I32 = 26 };
enum ggml_op { GGML_OP_NONE = 0 };
enum ggml_status { GGML_STATUS_FAILED = -1 };
enum ggml_tensor_flag { GGML_TENSOR_FLAG_COMPUTE = 16 };
enum ggml_log_level {
    GGML_LOG_LEVEL_DEBUG = 1, GGML_LOG_LEVEL_WARN = 3, GGML_LOG_LEVEL_ERROR = 4, GGML_LOG_LEVEL_CONT = 5
};

typedef struct ggml_tensor *tensor_p;
typedef void (*ggml_custom_op_t)(tensor_p, int, int, void *);
typedef void (*ggml_log_callback)(enum ggml_log_level, const char *, void *);

struct ggml_tensor {
    enum ggml_type type;
    struct ggml_backend_buffer *buffer;
    int64_t ne[4];
    size_t nb[4];
    enum ggml_op op;
    int32_t op_params[16], flags;
    tensor_p src[10], view_src;
    size_t view_offs;
    uintptr_t data;
    char name[64];
    void *extra;
    char padding[8];
};
struct ggml_init_params { size_t mem_size; void *mem_buffer; bool no_alloc; };
struct ggml_type_traits {
    const char *type_name;
    int64_t blck_size, blck_size_interleave;
    size_t type_size;
    bool is_quantized;
    void (*to_float)(const void *, float *, int64_t);
    void *from_float_ref;
};

struct ggml_context *ggml_init(struct ggml_init_params);
void ggml_free(struct ggml_context *);
const char *ggml_type_name(enum ggml_type), *ggml_op_name(enum ggml_op);
const char *ggml_get_name(const struct ggml_tensor *), *ggml_op_desc(const struct ggml_tensor *);
const struct ggml_type_traits *ggml_get_type_traits(enum ggml_type);
size_t ggml_tensor_overhead(void), ggml_row_size(enum ggml_type, int64_t), ggml_nbytes(const struct ggml_tensor *);
int64_t ggml_nrows(const struct ggml_tensor *);
struct ggml_cgraph *ggml_new_graph_custom(struct ggml_context *, size_t, bool);
tensor_p ggml_new_tensor_4d(struct ggml_context *, enum ggml_type, int64_t, int64_t, int64_t, int64_t);
tensor_p ggml_add(struct ggml_context *, tensor_p, tensor_p), ggml_mul(struct ggml_context *, tensor_p, tensor_p);
tensor_p ggml_norm(struct ggml_context *, tensor_p, float), ggml_rms_norm(struct ggml_context *, tensor_p, float);
tensor_p ggml_swiglu_split(struct ggml_context *, tensor_p, tensor_p);
tensor_p ggml_mul_mat(struct ggml_context *, tensor_p, tensor_p);
tensor_p ggml_flash_attn_ext(struct ggml_context *, tensor_p, tensor_p, tensor_p, tensor_p, float, float, float);
tensor_p ggml_custom_4d(struct ggml_context *, enum ggml_type, int64_t, int64_t, int64_t, int64_t, tensor_p *, int,
                        ggml_custom_op_t, int, void *);

/* ggml: devices and backends */

enum ggml_backend_dev_type {
    GGML_BACKEND_DEVICE_TYPE_CPU = 0, GGML_BACKEND_DEVICE_TYPE_GPU = 1, GGML_BACKEND_DEVICE_TYPE_IGPU = 2
};

typedef struct ggml_backend_reg *registry_p;
typedef struct ggml_backend_device *device_p;
typedef struct ggml_backend *backend_p;
typedef struct ggml_backend_buffer_type *buffer_type_p;
typedef struct ggml_backend_buffer *buffer_p;

/* Backends give these out by name. */
typedef void (*ggml_backend_set_n_threads_f)(backend_p, int);
typedef registry_p (*ggml_backend_rpc_add_server_f)(const char *);
typedef void (*ggml_backend_rpc_start_server_f)(const char *, const char *, size_t, size_t, device_p *);

struct ggml_backend_dev_caps { bool async, host_buffer, buffer_from_host_ptr, events, mmap_support; };
struct ggml_backend_dev_props {
    const char *name, *description;
    size_t memory_free, memory_total;
    enum ggml_backend_dev_type type;
    const char *device_id;
    struct ggml_backend_dev_caps caps;
    void *spare[16];
};

void ggml_backend_load_all_from_path(const char *);
registry_p ggml_backend_reg_by_name(const char *), ggml_backend_dev_backend_reg(device_p);
void *ggml_backend_reg_get_proc_address(registry_p, const char *);
size_t ggml_backend_reg_dev_count(registry_p), ggml_backend_dev_count(void);
device_p ggml_backend_reg_dev_get(registry_p, size_t), ggml_backend_dev_get(size_t);
device_p ggml_backend_dev_by_name(const char *), ggml_backend_dev_by_type(enum ggml_backend_dev_type);
device_p ggml_backend_get_device(backend_p), ggml_backend_buft_get_device(buffer_type_p);
const char *ggml_backend_dev_name(device_p), *ggml_backend_buft_name(buffer_type_p);
enum ggml_backend_dev_type ggml_backend_dev_type(device_p);
void ggml_backend_dev_memory(device_p, size_t *, size_t *);
void ggml_backend_dev_get_props(device_p, struct ggml_backend_dev_props *);
bool ggml_backend_dev_supports_buft(device_p, buffer_type_p);
bool ggml_backend_dev_offload_op(device_p, const struct ggml_tensor *);
backend_p ggml_backend_dev_init(device_p, const char *);
enum ggml_status ggml_backend_graph_compute(backend_p, struct ggml_cgraph *);
buffer_type_p ggml_backend_cpu_buffer_type(void);
buffer_type_p ggml_backend_dev_buffer_type(device_p), ggml_backend_dev_host_buffer_type(device_p);
bool ggml_backend_buft_is_host(buffer_type_p), ggml_backend_buffer_is_host(buffer_p);
size_t ggml_backend_buft_get_alloc_size(buffer_type_p, const struct ggml_tensor *);
buffer_p ggml_backend_buft_alloc_buffer(buffer_type_p, size_t);
void ggml_backend_buffer_free(buffer_p), ggml_backend_free(backend_p), *ggml_backend_buffer_get_base(buffer_p);
buffer_type_p ggml_backend_buffer_get_type(buffer_p);
void ggml_backend_buffer_clear(buffer_p, uint8_t);
enum ggml_status ggml_backend_tensor_alloc(buffer_p, tensor_p, void *);
void ggml_backend_tensor_set(tensor_p, const void *, size_t, size_t);
enum ggml_backend_buffer_usage { GGML_BACKEND_BUFFER_USAGE_COMPUTE = 2 };
enum ggml_backend_buffer_usage ggml_backend_buffer_get_usage(buffer_p);
size_t ggml_backend_buffer_get_size(buffer_p);

/* gguf: the tensors of a file */

struct gguf_init_params { bool no_alloc; struct ggml_context **ctx; };

struct gguf_context *gguf_init_from_file(const char *, struct gguf_init_params);
void gguf_free(struct gguf_context *);
int64_t gguf_get_n_tensors(const struct gguf_context *);
size_t gguf_get_data_offset(const struct gguf_context *);
size_t gguf_get_tensor_offset(const struct gguf_context *, int64_t);
size_t gguf_get_tensor_size(const struct gguf_context *, int64_t);
const char *gguf_get_tensor_name(const struct gguf_context *, int64_t);
enum ggml_type gguf_get_tensor_type(const struct gguf_context *, int64_t);
