# Our options for parts of llama.cpp. Its targets exist only once the project is read.

# Compile with less optimisation what does no arithmetic: images and audio, which okazu never sends,
# and the parsers of arguments, templates and HTTP.
function(okazu_quick_build)
    target_compile_options(mtmd PRIVATE -O0)
    target_compile_options(llama-common PRIVATE -O1)
    target_compile_options(cpp-httplib PRIVATE -O1)
endfunction()
cmake_language(DEFER CALL okazu_quick_build)

# For a batch, its matrix kernel reads four rows of weights side by side, which the CPU's own
# prefetcher does not follow, so a small batch mostly waits for memory. This latency makes GCC
# prefetch some 4 KB ahead, and the other parameters lift its reasons not to.
function(okazu_prefetch)
    if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
        set(ggml ${CMAKE_SOURCE_DIR}/ggml/src)
        set_property(
            SOURCE ${ggml}/ggml-cpu/llamafile/sgemm.cpp DIRECTORY ${ggml}
            APPEND PROPERTY COMPILE_OPTIONS
            -fprefetch-loop-arrays --param=prefetch-latency=20000
            --param=simultaneous-prefetches=10000
            --param=min-insn-to-prefetch-ratio=1 --param=prefetch-min-insn-to-mem-ratio=1
        )
    endif()
endfunction()
cmake_language(DEFER CALL okazu_prefetch)
