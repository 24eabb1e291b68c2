"""Infrastructure for kernels: compilation, SIMD lanes, LAPACK and native calls."""
