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

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn nor_does_one_of_several_typed_inputs_at_any_batch_size() -> Result<()> {
    let engine = Engine::cpu();
    let ids = engine.input([2], DType::I32)?;
    let scale = engine.input([1], DType::F32)?;
    let embedded = Layer::from(nnscript_core::nn::Embedding::new(5, 3)).apply(&ids)?;
    let scores = embedded
        .reduce(nnscript_core::Reduction::Sum, [1], false)?
        .mul(&scale)?;
    let model = Model::joining(&[ids, scale], &[scores.clone(), scores.argmax(1)?])?;

    let ids = Vec::from_iter((0..22).map(|index| index % 5));
    let scales = Vec::from_iter((0..11).map(|index| index as f32 - 4.5));
    let whole = [
        engine.tensor([11, 2], &ids)?,
        engine.tensor([11, 1], &scales)?,
    ];
    let expected = model.apply_all(&whole, Default::default())?;
    let expected_scores = expected[0].to_vec::<f32>()?;
    let expected_classes = expected[1].to_vec::<i32>()?;

    let mut predictor = model.predictor_up_to(&whole.each_ref().map(Tensor::spec))?;
    let mut scores = [0.0; 33];
    let mut classes = [0; 11];
    let before = ALLOCATIONS.get();
    for rows in [3, 11, 1, 8, 9] {
        predictor.set_input(0, &ids[..2 * rows])?;
        predictor.set_input(1, &scales[..rows])?;
        assert_eq!(predictor.run()?, rows);
        predictor.read_output(0, &mut scores[..3 * rows])?;
        predictor.read_output(1, &mut classes[..rows])?;
        assert_eq!(scores[..3 * rows], expected_scores[..3 * rows]);
        assert_eq!(classes[..rows], expected_classes[..rows]);
    }
    assert_eq!(ALLOCATIONS.get(), before);
    assert_fails(
        predictor.set_input(1, &[0.0f32; 12]),
        "from 1 to 11 samples",
    );
    assert_fails(predictor.set_input(0, &[0.0f32; 2]), "int32");
    Ok(())
}
