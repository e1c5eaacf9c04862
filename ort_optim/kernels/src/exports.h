// Marks a function that ONNX Runtime or Python finds by its name.
#pragma once

#if defined(ORT_OPTIM_LINKED_IN)
#define ORT_OPTIM_EXPORT extern "C"
#elif defined(_WIN32)
#define ORT_OPTIM_EXPORT extern "C" __declspec(dllexport)
#else
#define ORT_OPTIM_EXPORT extern "C" __attribute__((visibility("default")))
#endif
