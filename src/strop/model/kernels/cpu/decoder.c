// All the decoder's layers in one call, for inference. For a small batch, Python's overhead would add 50%.

enum { QUERY, KEY, VALUE, OUTPUT, GATE, UP, DOWN, MATRICES };

// A norm that the family lacks is null.
typedef struct {
    const float *before_attention, *after_attention, *before_mlp, *after_mlp, *query_norm, *key_norm;
    int64_t query_norm_size, key_norm_size, window, rope;  // `rope` indexes the cosines and sines, or is -1
} Layer;

// What the sampler keeps for the trainer, for each cache slot. A row of `outputs` has those of every matmul and every
// attention in turn, in the compute dtype. `lse` is [layers, capacity, heads]. If `outputs` is null, nothing is kept.
typedef struct {
    unit *outputs;
    float *lse;
    int64_t capacity, width;
} Kept;

// What the layers of one call have in common. `normed` and `spare` are scratch space.
typedef struct {
    float *x, *normed, *spare;
    int64_t tokens, hidden, bf16;
    double eps, residual_scale;
    const Kept *kept;
    const int64_t *slots;
    int64_t kept_columns;
} Stream;

static void keep(Stream *s, const float *out, int64_t width) {
    if (!s->kept->outputs) return;
#pragma omp parallel for if (s->tokens * width > THREADED / 4)
    for (int64_t r = 0; r < s->tokens; r++)
        for (int64_t c = 0; c < width; c += LANES)
            put(s->kept->outputs, s->slots[r] * s->kept->width + s->kept_columns + c, AT(out + r * width + c), s->bf16);
    s->kept_columns += width;
}

static void project(Stream *s, const unit *input, const Packed *w, float *out) {
    packed_linear(input, w, w + 1, out, s->tokens, 0, s->bf16);
    keep(s, out, w->outputs);
}

// For the trainer: out[r] is `width` columns of row slots[r] of `kept`, from `offset` on. A negative slot is skipped.
void gather_rows(const unit *kept, int64_t kept_width, int64_t offset, const int64_t *slots, float *out, int64_t rows,
                 int64_t width, int64_t bf16) {
#pragma omp parallel for if (rows * width > THREADED)
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; slots[r] >= 0 && c < width; c += LANES) {
            const int64_t next = slots[MIN(r + 1, rows - 1)] * kept_width + offset + c;
            __builtin_prefetch((const char *)kept + next * (bf16 ? 2 : 4));
            AT(out + r * width + c) = get(kept, slots[r] * kept_width + offset + c, bf16);
        }
}

// The residual stream after an optional norm, as a matmul takes it.
static const unit *read_stream(const Stream *s, const float *norm) {
    if (norm) rms_norm(s->x, norm, s->normed, s->tokens, s->hidden, s->eps);
    return operand(norm ? s->normed : s->x, s->spare, s->tokens * s->hidden, s->bf16);
}

// Project input[tokens, width] by `w`, apply an optional norm, and add the result to the residual stream.
static void add_to_stream(Stream *s, const float *input, int64_t width, const Packed *w, const float *norm) {
    project(s, operand(input, s->spare, s->tokens * width, s->bf16), w, s->normed);
    if (norm) rms_norm(s->normed, norm, s->normed, s->tokens, s->hidden, s->eps);
    const float scale = s->residual_scale;
    for (int64_t i = 0; i < s->tokens * s->hidden; i += LANES) AT(s->x + i) += AT(s->normed + i) * scale;
}

// x[tokens, hidden] goes through the layers in place. `matrices` has MATRICES for each layer, and one more to
// prefetch. `cache` has each layer's keys and values. `cache_attention` describes them and the three index arrays.
// `added` is [levels, tokens, hidden], and its level i is added to x after layer i.
void decoder_layers(float *x, const float *cos, const float *sin, const Layer *layers, const Packed *matrices,
                    unit *const *cache, const int64_t *table, const int64_t *starts, const int64_t *positions,
                    const int64_t *slots, const Kept *kept, const float *added, int64_t levels,
                    int64_t tokens, int64_t count, int64_t head_dim, int64_t pairs, int64_t capacity, int64_t bf16,
                    int64_t activation, double eps, double attention_scale, double residual_scale) {
    const int64_t hidden = matrices[DOWN].outputs, inner = matrices[UP].outputs;
    const int64_t heads = matrices[QUERY].outputs / head_dim, kv_heads = matrices[KEY].outputs / head_dim;
    const int64_t size = tokens * MAX(MAX(hidden, inner), heads * head_dim);
    float *a = allocate(5 * size), *b = a + size, *c = b + size;
    Stream stream = {x, c + size, c + 2 * size, tokens, hidden, bf16, eps, residual_scale, kept, slots};
#define LINEAR(input, which, out) project(&stream, input, w + which, out)
    for (int64_t i = 0; i < count; i++) {
        const Layer *layer = layers + i;
        const Packed *w = matrices + i * MATRICES;
        unit *keys = cache[2 * i], *values = cache[2 * i + 1];

        const unit *input = read_stream(&stream, layer->before_attention);
        LINEAR(input, QUERY, a), LINEAR(input, KEY, b), LINEAR(input, VALUE, c);
        if (layer->query_norm) {
            const int64_t query_size = layer->query_norm_size, key_size = layer->key_norm_size;
            rms_norm(a, layer->query_norm, a, tokens * heads * head_dim / query_size, query_size, eps);
            rms_norm(b, layer->key_norm, b, tokens * kv_heads * head_dim / key_size, key_size, eps);
        }
        if (layer->rope >= 0) {
            const int64_t at = layer->rope * tokens * pairs;
            rope(a, cos + at, sin + at, a, tokens, heads, head_dim, pairs, 1);
            rope(b, cos + at, sin + at, b, tokens, kv_heads, head_dim, pairs, 1);
        }
        for (int64_t at = 0; at < tokens * kv_heads; at++) {
            const int64_t slot = at % kv_heads * capacity + slots[at / kv_heads];
            for (int64_t k = 0; k < head_dim; k += LANES) {
                put(keys, slot * head_dim + k, AT(b + at * head_dim + k), bf16);
                put(values, slot * head_dim + k, AT(c + at * head_dim + k), bf16);
            }
        }
        float *lse = kept->outputs ? kept->lse + i * kept->capacity * heads : NULL;
        cache_attention(a, keys, values, table, starts, positions, b, lse, tokens, kv_heads, heads / kv_heads, head_dim,
                        capacity, layer->window, bf16, attention_scale);
        keep(&stream, b, heads * head_dim);
        add_to_stream(&stream, b, heads * head_dim, w + OUTPUT, layer->after_attention);

        input = read_stream(&stream, layer->before_mlp);
        LINEAR(input, GATE, a), LINEAR(input, UP, b);
        glu(a, b, a, tokens * inner, activation);
        add_to_stream(&stream, a, inner, w + DOWN, layer->after_mlp);
        for (int64_t at = 0; i < levels && at < tokens * hidden; at += LANES)
            AT(x + at) += AT(added + i * tokens * hidden + at);
    }
    free(a);
}
