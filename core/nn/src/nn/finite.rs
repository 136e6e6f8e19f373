//! Finding NaN and infinities in data, before they spread into weights.

use core::fmt::Display;

use crate::{Reduction, Result, Tensor};

/// Fails with the first row that has a NaN or an infinity. `name` is what the user calls the
/// tensor.
pub(crate) fn check_finite(data: &Tensor, name: &dyn Display) -> Result<()> {
    if !data.dtype().is_float()
        || data.size() == 0
        || data.rank() == 0
        || data.mean()?.item()?.is_finite()
    {
        return Ok(());
    }
    // A mean can also overflow, so a suspect row is read to make sure.
    let means = data
        .reduce(Reduction::Mean, &data.axes()[1..], false)?
        .to_f64_vec()?;
    for row in (0..means.len()).filter(|&row| !means[row].is_finite()) {
        let values = data.index(0, row as isize)?.to_f64_vec()?;
        if let Some(value) = values.into_iter().find(|value| !value.is_finite()) {
            bail!(
                Argument,
                "{name} has {value} in row {row}, counting from 0";
                "drop that row or fill in the value, as drop_missing and fill_missing do"
            );
        }
    }
    Ok(())
}
