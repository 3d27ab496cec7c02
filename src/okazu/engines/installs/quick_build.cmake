# Compile with less optimisation what does no arithmetic: images and audio, which okazu never sends,
# and the parsers of arguments, templates and HTTP. The targets exist only once the project is read.
function(okazu_quick_build)
    target_compile_options(mtmd PRIVATE -O0)
    target_compile_options(llama-common PRIVATE -O1)
    target_compile_options(cpp-httplib PRIVATE -O1)
endfunction()
cmake_language(DEFER CALL okazu_quick_build)
