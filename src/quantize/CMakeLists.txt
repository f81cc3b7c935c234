tonic_layer(quantize SOURCES gptq.cpp hessians.cpp quantizer.cpp scale_search.cpp USES train)

# Neither changes a result. They let the compiler vectorize the loops that round, and those that say they may be.
target_compile_options(tonic_quantize PRIVATE -fno-trapping-math -fopenmp-simd)
