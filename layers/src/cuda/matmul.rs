//! A linear layer or a 1 × 1 convolution as a matrix product in cuBLASLt.

use std::sync::Arc;

use burn::tensor::DType;
use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t::*, cublasLtMatmulDescAttributes_t::*,
    cublasLtMatmulPreferenceAttributes_t::*, cublasLtReductionScheme_t::*, cudaDataType_t::*,
};

use super::{Candidate, Context, Engine, Failure, Problem};
use crate::conv::geometry::Pass;

/// Algorithms that cuBLASLt is asked to rank.
const RANKED: usize = 8;

/// `D = op(A) · op(B) + beta · C + bias`, in cuBLAS's column-major terms. `A` is the pass's second operand.
struct Product {
    operation: sys::cublasLtMatmulDesc_t,
    layouts: Vec<sys::cublasLtMatrixLayout_t>,
    beta: f32,
    biased: bool,
    /// How a sum that is split among tiles may be added up.
    reduction: sys::cublasLtReductionScheme_t,
}

// SAFETY: the descriptors are host memory that only the device's thread uses once they are set up.
unsafe impl Send for Product {}
// SAFETY: as above.
unsafe impl Sync for Product {}

impl Drop for Product {
    fn drop(&mut self) {
        // SAFETY: this is the descriptors' one owner.
        unsafe {
            let _ = lt::destroy_matmul_desc(self.operation);
            for &layout in &self.layouts {
                let _ = lt::destroy_matrix_layout(layout);
            }
        }
    }
}

impl Product {
    fn new(p: Problem) -> Result<Self, CublasError> {
        let compute = match (p.dtype, p.tf32) {
            (DType::F32, true) => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        };
        let dtypes = [p.dtype, p.dtype, p.output_dtype].map(|dtype| match dtype {
            DType::BF16 => CUDA_R_16BF,
            DType::F16 => CUDA_R_16F,
            _ => CUDA_R_32F,
        });
        // A row-major matrix is its own transpose in column-major: channels are the rows here.
        let g = p.geometry;
        let x = [g.in_channels, g.in_pixels()];
        let w = [g.in_channels, g.out_channels];
        let y = [g.out_channels, g.in_pixels()];
        let (matrices, transposes) = match p.pass {
            Pass::Forward => ([w, x, y], [1i32, 0]),
            Pass::Input => ([w, y, x], [0, 0]),
            Pass::Weight => ([x, y, w], [0, 1]),
        };
        let mut product = Self {
            operation: lt::create_matmul_desc(compute, CUDA_R_32F)?,
            layouts: Vec::new(),
            beta: f32::from(p.accumulate),
            biased: p.biased,
            // In f32, never in a narrower result. Each scheme keeps its terms in a fixed order.
            reduction: match p.output_dtype {
                DType::F32 => CUBLASLT_REDUCTION_SCHEME_MASK,
                _ => CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
            },
        };
        for ([rows, columns], dtype) in matrices.into_iter().zip(dtypes) {
            let layout = lt::create_matrix_layout(dtype, rows as u64, columns as u64, rows as i64);
            product.layouts.push(layout?);
        }
        let names = [CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB];
        for (name, transpose) in names.into_iter().zip(transposes) {
            // SAFETY: both attributes are 32-bit integers, where 1 is `CUBLAS_OP_T`.
            unsafe { product.set(name, transpose) }?;
        }
        if p.biased {
            let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32;
            // SAFETY: the epilogue is a 32-bit integer.
            unsafe { product.set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue) }?;
        }
        Ok(product)
    }

    /// # Safety
    /// `T` must be the attribute's documented type.
    unsafe fn set<T>(
        &self,
        name: sys::cublasLtMatmulDescAttributes_t,
        value: T,
    ) -> Result<(), CublasError> {
        let place = (&raw const value).cast();
        // SAFETY: the caller vouches for the type.
        unsafe { lt::set_matmul_desc_attribute(self.operation, name, place, size_of::<T>()) }
    }

    fn ranked(
        &self,
        handle: sys::cublasLtHandle_t,
        workspace: u64,
    ) -> Result<Vec<sys::cublasLtMatmulHeuristicResult_t>, CublasError> {
        let preference = lt::create_matmul_pref()?;
        let reduction = self.reduction as u32;
        let mut results = Vec::with_capacity(RANKED);
        let mut count = 0;
        // SAFETY: the attributes have their documented sizes, and cuBLASLt initialises the first
        // `count` results, of at most `RANKED`.
        unsafe {
            let set =
                |name, value, size| lt::set_matmul_pref_attribute(preference, name, value, size);
            let ranked = set(
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                (&raw const workspace).cast(),
                8,
            )
            .and(set(
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                (&raw const reduction).cast(),
                4,
            ))
            .and_then(|()| {
                sys::cublasLtMatmulAlgoGetHeuristic(
                    handle,
                    self.operation,
                    self.layouts[0],
                    self.layouts[1],
                    self.layouts[2],
                    self.layouts[2],
                    preference,
                    RANKED as i32,
                    results.as_mut_ptr(),
                    &mut count,
                )
                .result()
            });
            lt::destroy_matmul_pref(preference).and(ranked)?;
            results.set_len(count as usize);
        }
        Ok(results)
    }
}

pub(super) fn candidates(
    context: &Context,
    problem: Problem,
    workspace: usize,
) -> Result<Vec<Candidate<'_>>, Failure> {
    let product = Arc::new(Product::new(problem).map_err(|error| error.to_string())?);
    let ranked = product.ranked(context.cublas()?, workspace as u64);
    let ranked = ranked.map_err(|error| error.to_string())?.into_iter();
    let candidates = ranked.map(|result| -> Candidate {
        let product = product.clone();
        Box::new(move || Ok(Arc::new(Algorithm(product.clone(), result))))
    });
    Ok(candidates.collect())
}

struct Algorithm(Arc<Product>, sys::cublasLtMatmulHeuristicResult_t);

impl Engine for Algorithm {
    fn workspace(&self) -> usize {
        self.1.workspaceSize
    }

    unsafe fn run(&self, context: &Context, operands: &[u64], scratch: u64) -> Result<(), Failure> {
        let (Self(product, result), alpha) = (self, 1f32);
        let out = operands[operands.len() - 1];
        let mut addend = out;
        if product.biased {
            addend = operands[3];
            // SAFETY: the attribute is a pointer, to a vector of the result's type.
            let set = unsafe { product.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands[2]) };
            set.map_err(|error| format!("cuBLASLt: {error}"))?;
        }
        // SAFETY: the caller vouches for the pointers. The sum may be written over its addend.
        let status = unsafe {
            sys::cublasLtMatmul(
                context.cublas()?,
                product.operation,
                (&raw const alpha).cast(),
                operands[1] as _,
                product.layouts[0],
                operands[0] as _,
                product.layouts[1],
                (&raw const product.beta).cast(),
                addend as _,
                product.layouts[2],
                out as _,
                product.layouts[2],
                &result.algo,
                scratch as _,
                result.workspaceSize,
                context.stream.cast(),
            )
        };
        status
            .result()
            .map_err(|error| format!("cuBLASLt: {error}"))
    }
}
