//! The table of everything that a script can call, and how it is put into Rhai.
//!
//! Each function is declared once, by its usage and a line of documentation. The usage is what
//! checks a call's arguments, what errors show, and what the reference page prints.

use std::any::TypeId;
use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use nnscript_io::names;
use rhai::Dynamic;

use super::call::{Call, Site};
use super::natives::{MAX_ARGUMENTS, MAX_VARIADIC_ARGUMENTS, Natives};
use super::types::{self, describe};
use super::usage::Usage;
use super::{classes, hints};
use crate::bindings::custom::control;
use crate::bindings::data::{datasets, tables};
use crate::bindings::sections;
use crate::bindings::tensors::{index, open_sizes, operators};
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::sleep_and_exit;
use crate::rhai_workarounds::{conditions, sorting, views};
use crate::runner::Run;

type Text = Cow<'static, str>;
type Setter = fn(&Call, &Dynamic) -> Result<()>;
type Body = Box<dyn Fn(&Call) -> Result<Dynamic>>;

pub(crate) struct Function {
    /// As in `full(shape, value, #{ dtype: "float32" })`, `t.take(indices, axis = 0)` or `t.shape`.
    pub usage: Text,
    pub doc: Text,
    /// Whether the body makes sense of the arguments by itself, and the usage is only for show.
    is_raw: bool,
    /// Whether it takes any arguments, among which a trailing map is no options.
    pub is_variadic: bool,
    parsed: OnceCell<Usage>,
    body: Body,
    setter: Option<Setter>,
}

/// Declares a function, a method or, if the usage has no parentheses, a property.
pub(crate) fn function<T: Clone + 'static>(
    usage: impl Into<Text>,
    doc: impl Into<Text>,
    body: impl Fn(&Call) -> Result<T> + 'static,
) -> Function {
    let body = Box::new(move |call: &Call| body(call).map(Dynamic::from));
    Function {
        usage: usage.into(),
        doc: doc.into(),
        is_raw: false,
        is_variadic: false,
        parsed: OnceCell::new(),
        body,
        setter: None,
    }
}

impl Function {
    pub fn raw(self) -> Self {
        Self {
            is_raw: true,
            ..self
        }
    }

    pub fn variadic(self) -> Self {
        Self {
            is_variadic: true,
            ..self.raw()
        }
    }

    /// Lets a property of a handle be assigned to.
    pub fn settable(self, setter: Setter) -> Self {
        Self {
            setter: Some(setter),
            ..self
        }
    }

    pub fn parsed(&self) -> &Usage {
        self.parsed.get_or_init(|| Usage::parse(&self.usage))
    }

    /// The `t` and the `take` of `t.take(..)`.
    pub fn receiver_and_name(&self) -> (Option<&str>, &str) {
        let head = self.usage.split('(').next().unwrap_or_default();
        head.split_once('.')
            .map_or((None, head), |(receiver, name)| (Some(receiver), name))
    }

    fn is_property(&self) -> bool {
        !self.usage.contains('(')
    }

    fn is_for(&self, type_id: TypeId) -> bool {
        self.receiver_and_name()
            .0
            .is_some_and(|receiver| types::receivers(receiver).any(|id| id == type_id))
    }

    fn call(&self, site: Site, arguments: Vec<Dynamic>) -> Result<Dynamic> {
        let mut call = Call::new(site, self, arguments);
        if !self.is_raw {
            call.check()?;
        }
        if site.engine().ranks().is_some() && crate::cluster::is_writer(call.name()) {
            return site
                .run
                .on_first_rank(call.name(), || (self.body)(&call))
                .map(Option::unwrap_or_default);
        }
        (self.body)(&call)
    }
}

pub(crate) struct Registry {
    /// Several types may have a method or property of one name.
    functions: BTreeMap<String, Rc<Vec<Function>>>,
    properties: Rc<Vec<Function>>,
}

impl Registry {
    pub fn new() -> Self {
        let mut functions = BTreeMap::<_, Vec<_>>::new();
        let mut properties = Vec::new();
        for function in sections()
            .into_iter()
            .flat_map(|(_, functions)| functions)
            .chain(classes::functions())
        {
            if function.is_property() {
                properties.push(function)
            } else {
                functions
                    .entry(function.receiver_and_name().1.to_owned())
                    .or_default()
                    .push(function)
            }
        }
        let functions = functions
            .into_iter()
            .map(|(name, variants)| (name, Rc::new(variants)))
            .collect();
        Self {
            functions,
            properties: Rc::new(properties),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.functions.contains_key(name)
    }

    /// Calls the function or method `name`, which must be declared.
    pub fn call(&self, name: &str, site: Site, arguments: Vec<Dynamic>) -> Result<Dynamic> {
        choose(&self.functions[name], &arguments)?.call(site, arguments)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.functions.keys().map(String::as_str)
    }

    /// How a function or a property of this name is written.
    pub fn usage(&self, name: &str) -> Option<String> {
        let properties = self
            .properties
            .iter()
            .filter(|property| property.receiver_and_name().1 == name);
        let functions = self
            .functions
            .get(name)
            .into_iter()
            .flat_map(|variants| variants.iter());
        let usages: Vec<&str> = functions
            .chain(properties)
            .map(|function| &*function.usage)
            .collect();
        (!usages.is_empty()).then(|| format!("the usage is {}", usages.join(" or ")))
    }

    pub fn install(&self, run: &Rc<Run>, rhai: &mut rhai::Engine) {
        let mut global = Natives::new(run);
        let mut namespaces = BTreeMap::<&str, Natives>::new();
        for (name, variants) in &self.functions {
            let (natives, name) = match name.split_once("::") {
                Some((namespace, name)) => (
                    namespaces
                        .entry(namespace)
                        .or_insert_with(|| Natives::new(run)),
                    name,
                ),
                None => (&mut global, name.as_str()),
            };
            let variants = Rc::clone(variants);
            let most = if variants.iter().any(|it| it.is_variadic) {
                MAX_VARIADIC_ARGUMENTS
            } else {
                MAX_ARGUMENTS
            };
            natives.add_for_up_to(most, name, move |site, arguments| {
                choose(&variants, &arguments)?.call(site, arguments)
            });
        }
        for name in hints::UNNEEDED.iter().map(|(name, _)| *name) {
            global.add_for_any_arguments(name, move |_, _| {
                Err(Fault::argument(hints::explain(name).unwrap_or_default()))
            });
        }
        for (index, property) in self.properties.iter().enumerate() {
            let (receiver, name) = property.receiver_and_name();
            for type_id in types::receivers(receiver.unwrap_or_default()) {
                let properties = Rc::clone(&self.properties);
                global.add(&format!("get${name}"), &[type_id], move |site, this| {
                    properties[index].call(site, this)
                });
                if let Some(setter) = property.setter {
                    let properties = Rc::clone(&self.properties);
                    global.add(
                        &format!("set${name}"),
                        &[type_id, TypeId::of::<Dynamic>()],
                        move |site, mut this| {
                            let value = this.remove(1);
                            setter(&Call::new(site, &properties[index], this), &value)
                                .map(Dynamic::from)
                        },
                    );
                }
            }
        }
        types::install(&mut global);
        control::install(&mut global);
        operators::install(&mut global, rhai);
        open_sizes::install(&mut global);
        index::install(&mut global);
        conditions::install(&mut global);
        sorting::install(&mut global);
        tables::install_indexer(&mut global);
        datasets::install_loop(&mut global.module, run);
        views::install(&mut global);
        sleep_and_exit::install(&mut global);

        rhai.register_global_module(Rc::new(global.module));
        for (namespace, natives) in namespaces {
            rhai.register_static_module(namespace, Rc::new(natives.module));
        }
    }

    /// The error for reading a property that `value` lacks.
    pub fn no_property(&self, value: &Dynamic, name: &str) -> Fault {
        let fault = Fault::argument(format!("{} has no property {name}", describe(value)));
        let known = self
            .properties
            .iter()
            .filter(|property| property.is_for(value.type_id()));
        match self.usage(name) {
            Some(usage) => fault.help(usage),
            None => fault.help(names::suggest(
                name,
                known.map(|property| property.receiver_and_name().1),
            )),
        }
    }
}

/// The method for the first argument's type, or else the function that takes anything.
fn choose<'a>(variants: &'a [Function], arguments: &[Dynamic]) -> Result<&'a Function> {
    let method = arguments.first().and_then(|first| {
        variants
            .iter()
            .find(|method| method.is_for(first.type_id()))
    });
    let general = || {
        variants
            .iter()
            .find(|function| matches!(function.receiver_and_name().0, None | Some("t")))
    };
    method.or_else(general).ok_or_else(|| {
        let name = variants[0].receiver_and_name().1;
        let given = arguments
            .first()
            .map_or_else(|| "nothing".to_owned(), describe);
        let usages: Vec<&str> = variants.iter().map(|method| &*method.usage).collect();
        Fault::argument(format!("{name} cannot be called on {given}"))
            .help(format!("the usage is {}", usages.join(" or ")))
    })
}
