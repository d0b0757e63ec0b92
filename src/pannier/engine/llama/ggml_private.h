/* Layouts from ggml's private headers, which any version may change. Each belongs to a capability, and is touched only
 * in a build whose self-test has proven that capability. The liberties are those of ggml_public.h, and one more:
 * a struct whose last field is `rest` is only the beginning of the real one.
 */

/* Graph hooks */

struct ggml_hash_set { size_t size; void *used, *keys; };
struct ggml_cgraph {
    int size, n_nodes, n_leafs;
    tensor_p *nodes;
    void *grads, *grad_accs, *leafs, *use_counts;
    struct ggml_hash_set visited_hash_set;
    int32_t order;
    uint64_t uid; /* new whenever llama.cpp builds a graph, rather than running the last one again */
};

/* Graph hooks and stand-in devices */

struct ggml_backend_i {
    void *get_name, *free, *set_tensor_async, *get_tensor_async, *set_tensor_2d_async, *get_tensor_2d_async;
    void *cpy_tensor_async, *synchronize, *graph_plan_create, *graph_plan_free, *graph_plan_update, *graph_plan_compute;
    enum ggml_status (*graph_compute)(backend_p, struct ggml_cgraph *);
    void *event_record, *event_wait, *graph_optimize;
};
struct ggml_backend { void *guid; struct ggml_backend_i iface; device_p device; void *context; };

/* Those two, and a worker's limit */

struct ggml_backend_device_i {
    const char *(*get_name)(device_p);
    void *get_description;
    void (*get_memory)(device_p, size_t *, size_t *);
    enum ggml_backend_dev_type (*get_type)(device_p);
    void (*get_props)(device_p, struct ggml_backend_dev_props *);
    backend_p (*init_backend)(device_p, const char *);
    buffer_type_p (*get_buffer_type)(device_p), (*get_host_buffer_type)(device_p);
    void *buffer_from_host_ptr;
    bool (*supports_op)(device_p, const struct ggml_tensor *);
    bool (*supports_buft)(device_p, buffer_type_p), (*offload_op)(device_p, const struct ggml_tensor *);
    void *event_new, *event_free, *event_synchronize;
};
struct ggml_backend_device { struct ggml_backend_device_i iface; registry_p reg; void *context; };

/* Stand-in devices and a worker's limit */

struct ggml_backend_buffer_type_i {
    const char *(*get_name)(buffer_type_p);
    buffer_p (*alloc_buffer)(buffer_type_p, size_t);
    void *alloc_buffer_n, *get_alignment, *get_max_size;
    size_t (*get_alloc_size)(buffer_type_p, const struct ggml_tensor *);
    void *get_alloc_size_n, *is_host;
};
struct ggml_backend_buffer_type { struct ggml_backend_buffer_type_i iface; device_p device; void *context; };

/* A worker's limit */

struct ggml_backend_buffer_i { void (*free_buffer)(buffer_p); char rest; };
struct ggml_backend_buffer { struct ggml_backend_buffer_i iface; char rest; };
