/* The Python module. It checks every length, so that a wrong call cannot reach other memory. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cpu.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MAX_SIZE (1 << 27) /* of a layer or a batch, so that no count overflows */

static bool refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return false;
}

static bool has_kernels(void) { return usable_paths() || refuse("this CPU has no such instructions"); }

static bool is_size(Py_ssize_t count) { return count >= 1 && count <= MAX_SIZE; }

/* Reads a `PassShape` of mlp_pass.py. */
static bool describe(PyObject *shape, Mlp *net, size_t *members) {
    const char *path;
    PyObject *sizes;
    Py_ssize_t count, rows, batches, workers;
    int norm;
    if (!PyArg_ParseTuple(shape, "sOnninn", &path, &sizes, &count, &rows, &norm, &batches, &workers))
        return false;
    size_t index = 0, usable = usable_paths();
    while (index < usable && strcmp(path, PATHS[index].name)) index++;
    if (index == usable) return refuse("this CPU has no such instructions");
    Py_ssize_t layers = PyTuple_Size(sizes) - 1;
    if (layers < 1 || layers > MAX_LAYERS || !is_size(rows) || !is_size(count))
        return refuse("too few or too many layers, members or rows");
    if (norm < 0 || norm >= NORM_COUNT) return refuse("there is no such norm");
    if (!is_size(batches) || !is_size(workers) || rows % (batches * workers))
        return refuse("the rows are not equal blocks of the workers");
    *net = (Mlp){rows, layers, .outer = PATHS[index].outer, .inner = PATHS[index].inner,
                 .norm = norm, .batches = batches, .workers = workers};
    for (Py_ssize_t l = 0; l <= layers; l++) {
        Py_ssize_t size = PyLong_AsSsize_t(PyTuple_GetItem(sizes, l));
        if (!is_size(size)) return refuse("a layer has no valid size");
        net->sizes[l] = size;
    }
    *members = count;
    net->stride = count * mlp_hidden_units(net);
    return true;
}

/* An argument: `copies` times `length` float32 values in a row, or None where it is OPTIONAL. */
enum { READ = 0, WRITTEN = 1, OPTIONAL = 2 };
typedef struct {
    PyObject *object;
    size_t copies, length;
    int use;
    Py_buffer view;
} Array;

static bool open_arrays(Array *arrays, size_t count) {
    for (Array *array = arrays; array < arrays + count; array++) {
        if (array->object == Py_None && array->use & OPTIONAL) continue;
        int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (array->use & WRITTEN ? PyBUF_WRITABLE : 0);
        if (PyObject_GetBuffer(array->object, &array->view, flags)) return false;
        size_t length;
        if (__builtin_mul_overflow(array->copies, array->length, &length) ||
            strcmp(array->view.format, "f") || array->view.len / sizeof(float) != length)
            return refuse("an array is not float32, or does not fit the network");
    }
    return true;
}

/* Returns what the call returns. */
static PyObject *close_arrays(Array *arrays, size_t count) {
    for (Array *array = arrays; array < arrays + count; array++) PyBuffer_Release(&array->view);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static float *part(const Array *array, size_t copy) {
    return array->view.buf ? (float *)array->view.buf + copy * array->length : NULL;
}

/* Kept between calls, since fresh pages cost more than a product. The GIL guards it. */
static float *scratch_of(size_t values) {
    static float *scratch;
    static size_t room;
    if (values > room) {
        free(scratch);
        scratch = aligned_alloc(64, (values + 15) / 16 * 64);
        room = scratch ? values : 0;
        if (!scratch) PyErr_NoMemory();
    }
    return scratch;
}

/* The arrays that both passes take, in this order. */
enum { FLAT, X, DROPOUT, MOMENTS, SAVED, OF_ONE_PASS };

static void list_arrays(Array *a, const Mlp *net, size_t members, bool is_forward) {
    const bool has_moments = net->norm == BATCH_NORM || net->norm == RUNNING_BATCH_NORM;
    const int moments_use = is_forward && net->norm == BATCH_NORM ? WRITTEN : READ;
    a[FLAT] = (Array){a[FLAT].object, members, mlp_parameters(net), .use = READ};
    a[X] = (Array){a[X].object, 1, net->rows * net->sizes[0], .use = READ};
    a[DROPOUT] = (Array){a[DROPOUT].object, net->rows, net->stride, .use = READ | OPTIONAL};
    a[MOMENTS] = (Array){a[MOMENTS].object, 2 * net->workers, net->stride,
                         .use = has_moments ? moments_use : OPTIONAL};
    a[SAVED] = (Array){a[SAVED].object, members, mlp_saved_values(net),
                       .use = is_forward ? WRITTEN | OPTIONAL : READ};
}

static void choose_member(Mlp *net, const Array *a, size_t member) {
    const size_t first_unit = member * mlp_hidden_units(net);
    net->dropout = part(a + DROPOUT, 0) ? part(a + DROPOUT, 0) + first_unit : NULL;
    net->moments = part(a + MOMENTS, 0) ? part(a + MOMENTS, 0) + first_unit : NULL;
}

static PyObject *saved_values(PyObject *Py_UNUSED(module), PyObject *shape) {
    Mlp net;
    size_t members;
    return describe(shape, &net, &members) ? PyLong_FromSize_t(mlp_saved_values(&net)) : NULL;
}

static PyObject *forward(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *shape, *y;
    Array a[OF_ONE_PASS + 1];
    Mlp net;
    size_t members;
    if (!PyArg_ParseTuple(args, "OOOOOOO", &shape, &a[FLAT].object, &a[X].object, &a[DROPOUT].object,
                          &a[MOMENTS].object, &a[SAVED].object, &y) ||
        !describe(shape, &net, &members))
        return NULL;
    list_arrays(a, &net, members, true);
    a[OF_ONE_PASS] = (Array){y, members, net.rows * net.sizes[net.layers], .use = WRITTEN};
    const size_t saved = mlp_saved_values(&net);
    float *scratch; /* its start holds the saved values if no backward pass will want them */
    if (open_arrays(a, COUNT(a)) && (scratch = scratch_of(saved + mlp_scratch_values(&net)))) {
        uint64_t modes = flush_denormals();
        for (size_t m = 0; m < members; m++) {
            choose_member(&net, a, m);
            mlp_forward(&net, part(a + FLAT, m), part(a + X, 0), part(a + SAVED, m) ?: scratch,
                        part(a + OF_ONE_PASS, m), scratch + saved);
        }
        set_modes(modes);
    }
    return close_arrays(a, COUNT(a));
}

static PyObject *backward(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { D_Y = OF_ONE_PASS, D_FLAT, D_X };
    PyObject *shape, *d_y, *d_flat, *d_x;
    Array a[D_X + 1];
    Mlp net;
    size_t members, varying;
    if (!PyArg_ParseTuple(args, "OOOOOOOOnO", &shape, &a[FLAT].object, &a[X].object,
                          &a[DROPOUT].object, &a[MOMENTS].object, &a[SAVED].object, &d_y, &d_flat,
                          &varying, &d_x) ||
        !describe(shape, &net, &members) ||
        !(varying <= net.sizes[0] || refuse("the network has fewer inputs")))
        return NULL;
    list_arrays(a, &net, members, false);
    a[D_Y] = (Array){d_y, members, net.rows * net.sizes[net.layers], .use = READ};
    a[D_FLAT] = (Array){d_flat, members, mlp_parameters(&net), .use = WRITTEN | OPTIONAL};
    a[D_X] = (Array){d_x, 1, net.rows * varying, .use = WRITTEN | OPTIONAL};
    float *scratch;
    if (open_arrays(a, COUNT(a)) && (scratch = scratch_of(mlp_scratch_values(&net)))) {
        uint64_t modes = flush_denormals();
        if (part(a + D_X, 0)) memset(part(a + D_X, 0), 0, a[D_X].view.len);
        for (size_t m = 0; m < members; m++) {
            choose_member(&net, a, m);
            mlp_backward(&net, part(a + FLAT, m), part(a + X, 0), part(a + SAVED, m),
                         part(a + D_Y, m), part(a + D_FLAT, m), varying, part(a + D_X, 0), scratch);
        }
        set_modes(modes);
    }
    return close_arrays(a, COUNT(a));
}

static PyObject *unit_weights(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *shape, *flat;
    Mlp net;
    size_t members;
    if (!PyArg_ParseTuple(args, "OO", &shape, &flat) || !describe(shape, &net, &members)) return NULL;
    Array a = {flat, members, mlp_parameters(&net), .use = WRITTEN};
    float *scratch;
    if (open_arrays(&a, 1) && (scratch = scratch_of(mlp_scratch_values(&net))))
        for (size_t m = 0; m < members; m++) mlp_unit_weights(&net, part(&a, m), scratch);
    return close_arrays(&a, 1);
}

/* Reads the rows, the atoms, the lowest atom and the spacing, which begin each of these calls. */
static bool describe_support(PyObject *support, Categorical *c) {
    return PyArg_ParseTuple(support, "nnff", &c->rows, &c->atoms, &c->low, &c->spacing) &&
           has_kernels() &&
           ((c->atoms >= 2 && c->atoms <= MAX_ATOMS) || refuse("too few or too many atoms"));
}

static PyObject *mean_return(PyObject *Py_UNUSED(module), PyObject *args) {
    Categorical c;
    PyObject *support, *logits, *mean, *slope;
    if (!PyArg_ParseTuple(args, "OOOO", &support, &logits, &mean, &slope) ||
        !describe_support(support, &c))
        return NULL;
    Array a[] = {
        {logits, c.rows, c.atoms, .use = READ},
        {mean, c.rows, 1, .use = WRITTEN},
        {slope, c.rows, c.atoms, .use = WRITTEN | OPTIONAL},
    };
    if (open_arrays(a, COUNT(a))) {
        uint64_t modes = flush_denormals();
        c.logits = part(a, 0);
        categorical_mean(&c, part(a + 1, 0), part(a + 2, 0));
        set_modes(modes);
    }
    return close_arrays(a, COUNT(a));
}

static PyObject *cross_entropy(PyObject *Py_UNUSED(module), PyObject *args) {
    Categorical c;
    Py_ssize_t members;
    PyObject *support, *logits, *target, *loss, *slope;
    if (!PyArg_ParseTuple(args, "OnOOOO", &support, &members, &target, &logits, &loss, &slope) ||
        !describe_support(support, &c) || !(is_size(c.rows) || refuse("too few or too many rows")))
        return NULL;
    Array a[] = {
        {target, c.rows, c.atoms, .use = READ},
        {logits, members, c.rows * c.atoms, .use = READ},
        {loss, members, c.rows, .use = WRITTEN},
        {slope, members, c.rows * c.atoms, .use = WRITTEN | OPTIONAL},
    };
    if (open_arrays(a, COUNT(a))) {
        uint64_t modes = flush_denormals();
        for (Py_ssize_t m = 0; m < members; m++) {
            c.logits = part(a + 1, m);
            categorical_cross_entropy(&c, part(a, 0), part(a + 2, m), part(a + 3, m));
        }
        set_modes(modes);
    }
    return close_arrays(a, COUNT(a));
}

static PyObject *project(PyObject *Py_UNUSED(module), PyObject *args) {
    Categorical c;
    PyObject *support, *logits, *shift, *scale, *projected;
    if (!PyArg_ParseTuple(args, "OOOOO", &support, &logits, &shift, &scale, &projected) ||
        !describe_support(support, &c))
        return NULL;
    Array a[] = {
        {logits, c.rows, c.atoms, .use = READ},
        {shift, c.rows, 1, .use = READ},
        {scale, c.rows, 1, .use = READ},
        {projected, c.rows, c.atoms, .use = WRITTEN},
    };
    if (open_arrays(a, COUNT(a))) {
        uint64_t modes = flush_denormals();
        c.logits = part(a, 0);
        categorical_project(&c, part(a + 1, 0), part(a + 2, 0), part(a + 3, 0));
        set_modes(modes);
    }
    return close_arrays(a, COUNT(a));
}

static PyObject *adam(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t count;
    PyObject *weights, *gradient, *mean, *mean_square;
    Adam step;
    if (!PyArg_ParseTuple(args, "nOOOOdddddd", &count, &weights, &gradient, &mean, &mean_square,
                          &step.lr, &step.beta1, &step.beta2, &step.eps, &step.weight_decay,
                          &step.step) || !has_kernels())
        return NULL;
    Array a[] = {
        {weights, 1, count, .use = WRITTEN},
        {gradient, 1, count, .use = READ},
        {mean, 1, count, .use = WRITTEN},
        {mean_square, 1, count, .use = WRITTEN},
    };
    if (open_arrays(a, COUNT(a))) {
        uint64_t modes = flush_denormals();
        adam_step(&step, count, part(a, 0), part(a + 1, 0), part(a + 2, 0), part(a + 3, 0));
        set_modes(modes);
    }
    return close_arrays(a, COUNT(a));
}

static PyObject *norm(PyObject *Py_UNUSED(module), PyObject *args) {
    Array a = {.copies = 1, .use = READ};
    if (!PyArg_ParseTuple(args, "nO", &a.length, &a.object) || !has_kernels())
        return NULL;
    bool opened = open_arrays(&a, 1);
    uint64_t modes = flush_denormals();
    double sum = opened ? square_sum(a.length, part(&a, 0)) : 0;
    set_modes(modes);
    PyBuffer_Release(&a.view);
    return opened ? PyFloat_FromDouble(sqrt(sum)) : NULL;
}

static PyObject *squash(PyObject *Py_UNUSED(module), PyObject *args) {
    Squash s;
    PyObject *head, *noise, *action, *log_prob;
    if (!PyArg_ParseTuple(args, "nnffOOOO", &s.rows, &s.actions, &s.low, &s.high, &head, &noise,
                          &action, &log_prob))
        return NULL;
    Array a[] = {
        {head, s.rows, 2 * s.actions, .use = READ},
        {noise, s.rows, s.actions, .use = READ},
        {action, s.rows, s.actions, .use = WRITTEN},
        {log_prob, s.rows, 1, .use = WRITTEN},
    };
    if (open_arrays(a, COUNT(a))) {
        s.head = part(a, 0), s.noise = part(a + 1, 0);
        squash_forward(&s, part(a + 2, 0), part(a + 3, 0));
    }
    return close_arrays(a, COUNT(a));
}

static PyObject *unsquash(PyObject *Py_UNUSED(module), PyObject *args) {
    Squash s;
    PyObject *head, *noise, *action, *d_action, *d_log_prob, *d_head;
    if (!PyArg_ParseTuple(args, "nnffOOOOOO", &s.rows, &s.actions, &s.low, &s.high, &head, &noise,
                          &action, &d_action, &d_log_prob, &d_head))
        return NULL;
    Array a[] = {
        {head, s.rows, 2 * s.actions, .use = READ},
        {noise, s.rows, s.actions, .use = READ},
        {action, s.rows, s.actions, .use = READ},
        {d_action, s.rows, s.actions, .use = READ},
        {d_log_prob, s.rows, 1, .use = READ},
        {d_head, s.rows, 2 * s.actions, .use = WRITTEN},
    };
    if (open_arrays(a, COUNT(a))) {
        s.head = part(a, 0), s.noise = part(a + 1, 0);
        squash_backward(&s, part(a + 2, 0), part(a + 3, 0), part(a + 4, 0), part(a + 5, 0));
    }
    return close_arrays(a, COUNT(a));
}

static PyObject *normalize(PyObject *Py_UNUSED(module), PyObject *args) {
    LayerNorm n = {0};
    float eps;
    PyObject *x, *gain, *statistics, *bias, *y;
    if (!PyArg_ParseTuple(args, "nnOOOOOf", &n.rows, &n.width, &x, &gain, &statistics, &bias, &y,
                          &eps) || !has_kernels())
        return NULL;
    Array a[] = {
        {x, n.rows, n.width, .use = READ},
        {gain, 1, n.width, .use = READ},
        {statistics, n.rows, 2, .use = WRITTEN},
        {bias, 1, n.width, .use = READ},
        {y, n.rows, n.width, .use = WRITTEN},
    };
    if (open_arrays(a, COUNT(a))) {
        n.x = part(a, 0), n.gain = part(a + 1, 0);
        layer_norm_forward(&n, part(a + 3, 0), eps, part(a + 4, 0), part(a + 2, 0));
    }
    return close_arrays(a, COUNT(a));
}

static PyObject *unnormalize(PyObject *Py_UNUSED(module), PyObject *args) {
    LayerNorm n = {0};
    PyObject *x, *gain, *statistics, *d_y, *d_x, *d_gain, *d_bias;
    if (!PyArg_ParseTuple(args, "nnOOOOOOO", &n.rows, &n.width, &x, &gain, &statistics, &d_y, &d_x,
                          &d_gain, &d_bias) || !has_kernels())
        return NULL;
    Array a[] = {
        {x, n.rows, n.width, .use = READ},
        {gain, 1, n.width, .use = READ},
        {statistics, n.rows, 2, .use = READ},
        {d_y, n.rows, n.width, .use = READ},
        {d_x, n.rows, n.width, .use = WRITTEN},
        {d_gain, 1, n.width, .use = WRITTEN},
        {d_bias, 1, n.width, .use = WRITTEN},
    };
    if (open_arrays(a, COUNT(a))) {
        n.x = part(a, 0), n.gain = part(a + 1, 0);
        layer_norm_backward(&n, part(a + 2, 0), part(a + 3, 0), part(a + 4, 0), part(a + 5, 0),
                            part(a + 6, 0));
    }
    return close_arrays(a, COUNT(a));
}

static PyObject *paths(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyTuple_New(usable_paths());
    for (size_t i = 0; names && i < usable_paths(); i++)
        PyTuple_SetItem(names, i, PyUnicode_FromString(PATHS[i].name));
    return names;
}

static PyMethodDef functions[] = {
    {"saved_values", saved_values, METH_O, NULL},
    {"forward", forward, METH_VARARGS, NULL},
    {"backward", backward, METH_VARARGS, NULL},
    {"unit_weights", unit_weights, METH_VARARGS, NULL},
    {"mean_return", mean_return, METH_VARARGS, NULL},
    {"cross_entropy", cross_entropy, METH_VARARGS, NULL},
    {"project", project, METH_VARARGS, NULL},
    {"adam", adam, METH_VARARGS, NULL},
    {"norm", norm, METH_VARARGS, NULL},
    {"squash", squash, METH_VARARGS, NULL},
    {"squash_backward", unsquash, METH_VARARGS, NULL},
    {"layer_norm", normalize, METH_VARARGS, NULL},
    {"layer_norm_backward", unnormalize, METH_VARARGS, NULL},
    {"paths", paths, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", .m_methods = functions};
    return PyModule_Create(&module);
}
