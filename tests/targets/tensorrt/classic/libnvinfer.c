/* A stand-in for TensorRT's libraries, with the symbols that the real Python bindings import.

Making a builder or a runtime starts CUDA as the real ones do, and fails in the same words. What is
made has methods that do nothing and return null. The compiler's command defines TRT_MAJOR and
CUDA_MAJOR. */
#include <dlfcn.h>
#include <stdio.h>

enum { ERROR = 1, INSUFFICIENT_DRIVER = 35, METHODS = 256 };
enum { LOG = TRT_MAJOR < 11 ? 0 : 4 }; /* From 11, a logger begins as a versioned interface. */
typedef void (*Log)(void *logger, int severity, const char *text);

static void *nothing(void) { return NULL; }
static void *(*methods[METHODS])(void) = {[0 ... METHODS - 1] = nothing};

static int start_cuda(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    int version = 0, device, error;
    if (driver) ((int (*)(int *))dlsym(driver, "cuDriverGetVersion"))(&version);
    if (version / 1000 < CUDA_MAJOR) return INSUFFICIENT_DRIVER;
    if ((error = ((int (*)(unsigned))dlsym(driver, "cuInit"))(0))) return error;
    if ((error = ((int (*)(int *, int))dlsym(driver, "cuDeviceGet"))(&device, 0))) return error;
    return ((int (*)(void **, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, device);
}

static void *make(void *logger, const char *function) {
    /* An interface is its table of methods, and a pointer to its implementation. */
    static void *objects[256][2];
    static unsigned made;
    char text[256];
    int error = start_cuda();
    if (!error) {
        void **object = objects[made++ % 256];
        return object[0] = methods, object[1] = object, object;
    }
    snprintf(text, sizeof text,
             "%s: Error Code 6: API Usage Error (CUDA initialization failure with error: %d. "
             "Please check your CUDA installation)", function, error);
    (*(Log **)logger)[LOG](logger, ERROR, text);
    return NULL;
}

void *createInferBuilder_INTERNAL(void *logger, int version) { return make(logger, "createInferBuilder"); }
void *createInferRuntime_INTERNAL(void *logger, int version) { return make(logger, "createInferRuntime"); }
void *createInferRefitter_INTERNAL(void) { return NULL; }
void *createNvOnnxParser_INTERNAL(void) { return NULL; }
void *createNvOnnxParserRefitter_INTERNAL(void) { return NULL; }
void *getBuilderPluginRegistry(void) { return NULL; }
void *getPluginRegistry(void) { return NULL; }
int getNvOnnxParserVersion(void) { return 0; }
int initLibNvInferPlugins(void) { return 1; }
