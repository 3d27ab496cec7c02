// Use fewer threads while other programs take their cores.
//
// A step has hundreds of barriers, and at each one all threads wait for any that has lost its core.
// So each thread reports how long Linux has kept it waiting, and the next steps leave out as many
// threads as there were cores missing. From time to time, a step tries more again.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// how many of `wanted` threads the next graph should use
int ggml_cpu_crowding_threads(int wanted);

// each thread calls this once it has done its part of a graph
void ggml_cpu_crowding_report(int ith);

#ifdef __cplusplus
}
#endif
