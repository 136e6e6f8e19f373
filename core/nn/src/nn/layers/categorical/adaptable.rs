//! An option that `adapt` can fill in.

use alloc::{rc::Rc, string::String, vec::Vec};
use core::{any::Any, cell::RefCell, fmt};

use crate::{
    DType, Engine, Result, Spec, Variable,
    config::{Given, Setting, Value},
};

/// A list, such as a vocabulary, that a layer is given or else learns from data. Either way it is
/// stored among the layer's options.
pub struct Adaptable<T> {
    items: RefCell<Option<Rc<[T]>>>,
    /// What the layer has worked out from the items, such as an index.
    derived: RefCell<Option<Rc<dyn Any>>>,
}

impl<T> Adaptable<T> {
    pub(super) fn of(items: Option<Rc<[T]>>) -> Self {
        Self {
            items: RefCell::new(items),
            derived: RefCell::default(),
        }
    }

    pub(super) fn get(&self) -> Option<Rc<[T]>> {
        self.items.borrow().clone()
    }

    pub(super) fn set(&self, items: Option<Rc<[T]>>) {
        self.items.replace(items);
        self.derived.take();
    }

    /// What `derive` gives, which is called once for each value of the list.
    pub(super) fn derived<D: Any>(&self, derive: impl FnOnce() -> Result<D>) -> Result<Rc<D>> {
        let kept = self.derived.borrow().clone();
        if let Some(derived) = kept.and_then(|derived| derived.downcast().ok()) {
            return Ok(derived);
        }
        let derived = Rc::new(derive()?);
        self.derived.replace(Some(derived.clone()));
        Ok(derived)
    }
}

/// A vector for plans to read, which takes no memory until one runs.
pub(super) fn table(
    engine: &Engine,
    name: &str,
    dtype: DType,
    values: Vec<f64>,
) -> Result<Variable> {
    let spec = Spec::new([values.len()], dtype)?;
    let variable = Variable::deferred(engine, spec, move |engine| {
        engine.tensor_from_fn(spec.shape, dtype, |index| values[index])
    });
    variable.set_name(name);
    variable.set_trainable(false);
    Ok(variable)
}

impl<T> Clone for Adaptable<T> {
    fn clone(&self) -> Self {
        Self::of(self.get())
    }
}

impl<T> fmt::Debug for Adaptable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} items", self.get().map_or(0, |items| items.len()))
    }
}

impl<T: Setting> Setting for Adaptable<T> {
    fn from_value(value: &Value) -> Result<Self> {
        if let Value::Text(_) = value {
            return Err(value
                .unexpected("an array")
                .with_help("read a file with read_lines(path)"));
        }
        Ok(Self::of(Option::<Vec<T>>::from_value(value)?.map(Rc::from)))
    }

    fn to_value(&self) -> Value {
        self.get().map_or(Value::None, |items| {
            Value::List(items.iter().map(T::to_value).collect())
        })
    }
}

impl<T> Given<Adaptable<T>> for Vec<T> {
    fn into_setting(self) -> Adaptable<T> {
        Adaptable::of(Some(self.into()))
    }
}

impl<T, const N: usize> Given<Adaptable<T>> for [T; N] {
    fn into_setting(self) -> Adaptable<T> {
        Adaptable::of(Some(self.into()))
    }
}

impl<const N: usize> Given<Adaptable<String>> for [&str; N] {
    fn into_setting(self) -> Adaptable<String> {
        Adaptable::of(Some(self.map(String::from).into()))
    }
}
