//! Skips the assignment that Rhai makes after a method call on an indexed value.
//!
//! After `t[0].to_array().len()`, Rhai assigns the row back to `t` in case the method changed it,
//! which would copy `t`. So a row is tagged with the position of the brackets that read it. If it
//! comes back to the same brackets with that tag, it has not changed.

use rhai::Dynamic;

use crate::bindings::calls::call::Site;

/// Tags a value that the brackets at `site` have just read.
pub(crate) fn mark_as_read(site: Site, value: &mut Dynamic) {
    value.set_tag(position_tag(site).unwrap_or(0) as _);
}

/// Removes the tag, so that the value is assigned back.
pub(crate) fn mark_as_changed(value: &mut Dynamic) {
    value.set_tag(0);
}

/// Whether `value` is still what the brackets at `site` read.
pub(crate) fn is_unchanged(site: Site, value: &Dynamic) -> bool {
    position_tag(site) == Some(value.tag() as _)
}

/// The line and column of the brackets, packed into one number.
fn position_tag(site: Site) -> Option<i32> {
    let position = site.context.call_position();
    let column = i16::try_from(position.position()?).ok()?;
    Some((position.line()? as i32) << 15 | i32::from(column))
}
