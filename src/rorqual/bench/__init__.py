"""The benchmarks behind `rorqual bench`. Their flags, case grammar and result files follow vLLM's."""
