//! Matrix products on the CPU.

/// Returns an upper bound on the elements that `gemm` packs for one `[m, k] × [k, n]` product.
pub(crate) fn estimate_packing([m, k, n]: [usize; 3]) -> usize {
    /// `gemm` splits `k` into blocks that fit the L1 cache: at most so long for 64 KiB.
    const MAX_BLOCK_DEPTH: usize = 1024;
    /// It packs the right operand of a row-major product ahead only up to so many columns.
    const MAX_PACKED_COLUMNS: usize = 1024;
    let depth = k.min(MAX_BLOCK_DEPTH);
    // It packs as many rows of the left operand as fit the L3 cache.
    let left = match gemm_common::cache::CACHE_INFO[2].cache_bytes / size_of::<f32>() {
        0 => depth * m,
        capacity => capacity.min(depth * m),
    };
    left + depth * n.min(MAX_PACKED_COLUMNS)
}

/// `rows × columns` elements of a slice, the first at its start.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    data: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    pub fn rows(data: &'a [f32], shape: [usize; 2], row_stride: usize) -> Self {
        assert!((shape[0] - 1) * row_stride + shape[1] <= data.len());
        let strides = [row_stride, 1];
        Self {
            data,
            shape,
            strides,
        }
    }

    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// Writes or adds `self × right` to rows of `out` that are `row_stride` apart.
    pub fn times(self, right: Self, out: &mut [f32], row_stride: usize, accumulate: bool) {
        let ([m, k], [_, n]) = (self.shape, right.shape);
        assert!(right.shape[0] == k && (m - 1) * row_stride + n <= out.len());
        let parallelism = match m * n * k {
            ..0x10_0000 => gemm::Parallelism::None,
            // Work that is already spread over the threads stays on its own.
            _ if rayon::current_thread_index().is_some() => gemm::Parallelism::None,
            _ => gemm::Parallelism::Rayon(0),
        };
        // SAFETY: `rows` and the assertion above keep each matrix inside its slice.
        unsafe {
            gemm::gemm(
                m,
                n,
                k,
                out.as_mut_ptr(),
                1,
                row_stride as isize,
                accumulate,
                self.data.as_ptr(),
                self.strides[1] as isize,
                self.strides[0] as isize,
                right.data.as_ptr(),
                right.strides[1] as isize,
                right.strides[0] as isize,
                1.0,
                1.0,
                false,
                false,
                false,
                parallelism,
            );
        }
    }
}
