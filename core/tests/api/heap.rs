//! What the ledger cannot see: the engine's own use of the heap.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use nnscript_core::train::Event;

use super::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<isize> = const { Cell::new(0) };
}

/// What this thread has allocated and not freed.
pub fn bytes() -> isize {
    BYTES.get()
}

struct Counting;

// SAFETY: every call goes straight to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn an_engine_and_its_models_leave_nothing_on_the_heap() -> Result<()> {
    let before = BYTES.get();
    {
        let engine = Engine::cpu();
        let (x, y) = quadrants(&engine, 50)?;
        let model = classifier(&engine)?;
        model.fit(&x, &y, Fit::epochs(2).validation_split(0.2))?;
        Model::new(
            &model.input().unwrap(),
            &model.output().unwrap().mul(x.mean()?)?,
        )?
        .predict(&x)?;
    }
    assert_eq!(BYTES.get(), before);
    Ok(())
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn training_steps_allocate_nothing() -> Result<()> {
    let engine = Engine::cpu();
    // Without AVX2 the step's five products go to matrixmultiply, which allocates for each.
    #[cfg(target_arch = "x86_64")]
    let per_step = if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        0
    } else {
        5
    };
    #[cfg(target_arch = "aarch64")]
    let per_step = 0;

    let (x, y) = quadrants(&engine, 100)?;
    let mut counts = Vec::with_capacity(10);
    let watch = Fit::epochs(1).batch_size(11).on(Event::BatchEnd, |_| {
        counts.push(ALLOCATIONS.get());
        Ok(())
    });
    classifier(&engine)?.fit(&x, &y, watch)?;
    assert_eq!(counts[9] - counts[0], 9 * per_step);
    Ok(())
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn a_prepared_prediction_allocates_nothing_from_the_first_on() -> Result<()> {
    let mut predictor = classifier(&Engine::cpu())?.predictor([1, 2])?;
    let mut output = [0.0; 4];
    let before = ALLOCATIONS.get();
    for row in [[0.5, -0.5], [0.1, 0.9]] {
        predictor.predict(&row, &mut output)?;
    }
    assert_eq!(ALLOCATIONS.get(), before);
    assert_near(&[output.iter().sum()], &[1.0], 1e-6);
    Ok(())
}
