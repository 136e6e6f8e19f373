//! Tensors past 2^31 elements. It needs 5 GB on the device.

use nnscript_core::{DType, Reduction, Result};

#[test]
fn positions_past_two_to_the_31_are_reached() -> Result<()> {
    const ROWS: usize = 33_000;
    const COLUMNS: usize = 65_552;
    let engine = nnscript_cuda::open(0)?.engine;
    let rows = engine.tensor_from_fn([ROWS, 1], DType::U8, |row| (row % 251) as f64)?;
    let columns = engine.tensor_from_fn([COLUMNS], DType::U8, |column| (column % 7) as f64)?;
    let whole = rows.maximum(&columns)?;
    let row =
        |row: usize| Vec::from_iter((0..COLUMNS).map(|column| (row % 251).max(column % 7) as u8));

    // This row starts past 2^31, and its own value is below some of the columns'.
    let far = 131 * 251 + 3;
    assert!(far * COLUMNS > 1 << 31);
    assert!(
        whole
            .take(&engine.tensor([1], &[far as i32])?, 0)?
            .to_vec::<u8>()?
            == row(far)
    );
    assert!(whole.flip(0)?.index(0, 0)?.to_vec::<u8>()? == row(ROWS - 1));
    let largest = whole.reduce(Reduction::Max, [1], false)?.to_vec::<u8>()?;
    assert!(
        largest
            .into_iter()
            .eq((0..ROWS).map(|row| (row % 251).max(6) as u8))
    );
    Ok(())
}
