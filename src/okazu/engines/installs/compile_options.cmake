# Our options for parts of llama.cpp. Its targets exist only once the project is read.

# GCC 12 warns of its own AVX-512 headers by the megabyte.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-w>")

# Outside ggml, the compiler spends its time on reading the same headers for each file, and on
# optimising code that does no arithmetic. So a target's files are compiled in groups:
#   COLD   runs once or never, and is not optimised;
#   APART  cannot share a group, because its private names clash with others;
#   HOT    loops over the vocabulary for each token, and keeps its optimisation;
# and the rest are optimised lightly. Each is a pattern for file names.
function(okazu_group target)
    cmake_parse_arguments(PARSE_ARGV 1 "" "" "COLD;APART;HOT" "")
    get_target_property(sources ${target} SOURCES)
    get_target_property(from ${target} SOURCE_DIR)
    get_target_property(to ${target} BINARY_DIR)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    target_compile_options(${target} PRIVATE -O1)
    list(FILTER sources INCLUDE REGEX "[.]cpp$")
    foreach(source ${sources})
        cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${from})
        cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${from} OUTPUT_VARIABLE name)
        set(group warm)
        if(_COLD AND name MATCHES "${_COLD}")
            set(group cold)
        endif()
        if(_HOT AND name MATCHES "${_HOT}")
            set(properties COMPILE_OPTIONS -O2)
        elseif(_APART AND name MATCHES "${_APART}" AND group STREQUAL cold)
            set(properties COMPILE_OPTIONS -O0)
        elseif(_APART AND name MATCHES "${_APART}")
            set(properties SKIP_UNITY_BUILD_INCLUSION ON)
        else()
            set(properties SKIP_UNITY_BUILD_INCLUSION OFF UNITY_GROUP ${group})
        endif()
        set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES ${properties})
    endforeach()
    set_source_files_properties(
        ${to}/CMakeFiles/${target}.dir/Unity/unity_cold_cxx.cxx TARGET_DIRECTORY ${target}
        PROPERTIES COMPILE_OPTIONS -O0
    )
endfunction()

function(okazu_quick_build)
    okazu_group(mtmd COLD "." APART "mtmd-helper" HOT "clip-lora")
    okazu_group(
        llama COLD "^models/|llama-(model|quant|chat)|unicode-data" APART "deepseek4|dsv4|glm5-next"
        HOT "llama-(sampler|grammar)"
    )
    okazu_group(
        llama-common COLD "^(arg|console|debug|download|fit|hf-cache|imatrix|preset)|^parsers/"
        APART "^json.cpp|jinja/value" HOT "^sampling"
    )
    okazu_group(server-context COLD "server-(tools|mcp)" HOT "server-(drafts|scores)")
    okazu_group(llama-server-impl COLD "server(-models)?.cpp")
    foreach(name gguf ggml-backend-meta ggml-opt)
        set(source ${CMAKE_SOURCE_DIR}/ggml/src/${name}.cpp)
        set_source_files_properties(${source} TARGET_DIRECTORY ggml-base PROPERTIES COMPILE_OPTIONS -Og)
    endforeach()
    target_compile_options(cpp-httplib PRIVATE -Og)
    target_compile_options(llama-perplexity-impl PRIVATE -O0)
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

# GCC 12's `_tile_loadconfig` declares that it reads 8 of its 64 bytes, so the stores to the rest
# are dropped as dead, and a quantized model ends with an illegal instruction on a CPU with AMX.
function(okazu_keep_tile_config)
    if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
        set(ggml ${CMAKE_SOURCE_DIR}/ggml/src)
        set_property(
            SOURCE ${ggml}/ggml-cpu/amx/mmq.cpp DIRECTORY ${ggml}
            APPEND PROPERTY COMPILE_OPTIONS -fno-tree-dse -fno-dse
        )
    endif()
endfunction()
cmake_language(DEFER CALL okazu_keep_tile_config)
