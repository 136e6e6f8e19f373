//! A host that gives a model strings.

use nnscript_core::nn::{Concatenate, Discretization, OutputMode, StringLookup, TextVectorization};
use nnscript_core::train::{Batch, Batching};
use nnscript_core::{Result, Spec, prelude::*};

#[test]
fn a_stored_model_takes_a_row_of_text_categories_and_numbers() -> Result<()> {
    let engine = Engine::cpu();
    let input = |name, dtype| engine.input_with([1], dtype, Some(name), None);
    let inputs = [
        input("review", DType::String)?,
        input("town", DType::String)?,
        input("age", DType::F32)?,
    ];
    let reviews = engine.strings([4], ["Fine!", "dull", "a fine film", "so dull"])?;

    let words = Layer::from(TextVectorization::new().output_mode(OutputMode::MultiHot));
    words.adapt(&reviews)?;
    assert_eq!(words.get_vocabulary()?[..3], ["[UNK]", "fine", "dull"]);
    let towns = StringLookup::new()
        .vocabulary(["Bath", "York"])
        .output_mode(OutputMode::OneHot);
    let ages = Discretization::new()
        .bin_boundaries([30.0])
        .output_mode(OutputMode::OneHot);
    let features = [
        words.apply(&inputs[0])?,
        Layer::from(towns).apply(&inputs[1])?,
        Layer::from(ages).apply(&inputs[2])?,
    ];
    let joined = Layer::from(Concatenate::new()).apply_all(&features, Default::default())?;
    let output = Layer::from(Dense::new(1).activation(Sigmoid)).apply(&joined[0])?;
    let model = Model::joining(&inputs, &[output])?;

    let columns = [
        ("review", reviews),
        (
            "town",
            engine.strings([4], ["Bath", "Bath", "York", "York"])?,
        ),
        ("age", engine.tensor([4], &[20.0, 20.0, 40.0, 40.0])?),
    ];
    let data = Data::rows(Batch::named(
        &columns,
        &[engine.tensor([4], &[1, 0, 1, 0])?],
    ))?;
    model.compile(Adam::new().learning_rate(0.2), Loss::BinaryCrossentropy, [])?;
    model.fit_data(&data, Fit::epochs(30))?;

    let loaded = Model::from_saved(&engine, model.to_saved()?)?;
    let row = [
        ("age", engine.tensor([1], &[33.0])?),
        ("review", engine.strings([1], ["Just FINE."])?),
        ("town", engine.strings([1], ["Hull"])?),
    ];
    let scores = loaded.predict_data(&Data::rows(Batch::named(&row, &[]))?, Batching::default())?;
    assert!(scores[0].item()? > 0.8, "{}", scores[0]);

    let refusal = loaded
        .predictor_up_to(&[Spec::new([1, 1], DType::String)?])
        .unwrap_err();
    assert!(
        refusal.message().contains("cannot take strings"),
        "{refusal}"
    );
    Ok(())
}

#[test]
fn strings_never_reach_a_kernel() -> Result<()> {
    let engine = Engine::cpu();
    let strings = engine.strings([2], ["a", "b"])?;
    assert_eq!(strings.reshape([2, 1])?.as_strings()?.len(), 2);
    let attempts = [
        strings.exp(),
        strings.slice(0, ..1),
        strings.astype(DType::U8),
        engine.ones([2], DType::F32)?.astype(DType::String),
        engine.ones([2], DType::F32)?.take(&strings, 0),
        engine.zeros([2], DType::String),
        engine.tensor_from_bytes([1], DType::String, &[0]),
        engine.tensor_from_fn([1], DType::String, |_| 0.0),
        Variable::zeros(&engine, strings.spec()).value(),
        Variable::new(&strings).and_then(|variable| variable.value()),
    ];
    for (index, attempt) in attempts.into_iter().enumerate() {
        assert!(attempt.is_err(), "attempt {index}");
    }
    assert!(strings.to_vec::<u8>().is_err() && engine.strings([3], ["a"]).is_err());
    Ok(())
}
