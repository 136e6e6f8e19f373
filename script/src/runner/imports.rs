//! `import`: finds a file beside the one that imports it, and keeps its closures callable from
//! elsewhere.
//!
//! A file is parsed once and evaluated at each import, so what it exports goes with the block that
//! imported it. Rhai's own resolver would keep those tensors until the run ended.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rhai::{
    AST, Dynamic, EvalAltResult, EvalContext, GlobalRuntimeState, Module, Position, Scope, Stmt,
};

use super::{Run, Source, read_script};
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::CLOSURE_PREFIX;

const MAX_DEPTH: usize = 32;

/// An alias, and its module once the import has run.
type Kept = (String, Option<Rc<Module>>);

/// A file may be evaluated again, so its text is kept with its syntax tree.
type Parsed = (Rc<AST>, Rc<Source>);

#[derive(Default)]
pub(crate) struct Imports {
    parsed: RefCell<BTreeMap<PathBuf, Parsed>>,
    under_way: RefCell<Vec<PathBuf>>,
    /// By the name of each closure, the functions of its file.
    functions: RefCell<BTreeMap<String, Rc<Module>>>,
    /// The imports that outlast a session's piece, by the position of their path.
    kept: RefCell<BTreeMap<Position, Kept>>,
}

pub(crate) struct Resolver(pub Rc<Run>);

impl rhai::ModuleResolver for Resolver {
    fn resolve(
        &self,
        rhai: &rhai::Engine,
        _: Option<&str>,
        path: &str,
        position: Position,
    ) -> Result<Rc<Module>, Box<EvalAltResult>> {
        self.resolve_raw(
            rhai,
            &mut rhai.new_global_runtime_state(),
            &mut Scope::new(),
            path,
            position,
        )
    }

    fn resolve_raw(
        &self,
        rhai: &rhai::Engine,
        global: &mut GlobalRuntimeState,
        _: &mut Scope,
        path: &str,
        position: Position,
    ) -> Result<Rc<Module>, Box<EvalAltResult>> {
        let Resolver(run) = self;
        let folder = run
            .sources
            .borrow()
            .locate(position)
            .map(|(source, _)| source.folder.clone());
        let file = if path.ends_with(".rhai") {
            path.to_owned()
        } else {
            format!("{path}.rhai")
        };
        let path = folder.unwrap_or_default().join(file);
        let module = match run.admit(path) {
            Ok(path) => run.imports.import(run, rhai, global, &path, position),
            Err(refusal) => Err(refusal.into()),
        };
        let module = module.map_err(|fault| run.throw(fault, position))?;
        if let Some((_, kept)) = run.imports.kept.borrow_mut().get_mut(&position) {
            *kept = Some(Rc::clone(&module));
        }
        Ok(module)
    }
}

impl Imports {
    /// Calls `evaluate`, and also gives what `ast` imported outside any block, by alias.
    pub fn keeping<T>(
        &self,
        ast: &AST,
        evaluate: impl FnOnce() -> T,
    ) -> (T, Vec<(String, Rc<Module>)>) {
        let outermost = ast
            .statements()
            .iter()
            .filter_map(|statement| match statement {
                Stmt::Import(import, _) if !import.1.name.is_empty() => {
                    Some((import.0.start_position(), (import.1.name.to_string(), None)))
                }
                _ => None,
            });
        self.kept.replace(outermost.collect());
        let result = evaluate();
        (
            result,
            self.kept
                .take()
                .into_values()
                .filter_map(|(alias, module)| Some((alias, module?)))
                .collect(),
        )
    }

    fn import(
        &self,
        run: &Run,
        rhai: &rhai::Engine,
        global: &mut GlobalRuntimeState,
        path: &Path,
        position: Position,
    ) -> Result<Rc<Module>> {
        let name = path.display().to_string();
        let key = path.canonicalize().map_err(|error| {
            Fault::file(format!("cannot import {name}: {error}"))
                .help("an import is relative to the importing file")
        })?;
        if self.under_way.borrow().contains(&key) {
            return Err(Fault::file(format!("{name} ends up importing itself"))
                .help("move what the files share into one that imports neither"));
        }
        if self.under_way.borrow().len() == MAX_DEPTH {
            return Err(Fault::file(format!(
                "importing {name} nests imports more than {MAX_DEPTH} deep"
            )));
        }

        let parsed = self.parsed.borrow().get(&key).cloned();
        let ast = match parsed {
            Some((ast, _)) => ast,
            None => {
                let source = run.add_source(name.clone(), path.parent(), &read_script(path)?)?;
                let ast = Rc::new(run.compile(rhai, &source, &AST::empty())?);
                self.parsed
                    .borrow_mut()
                    .insert(key.clone(), (Rc::clone(&ast), source));
                ast
            }
        };

        self.under_way.borrow_mut().push(key);
        let module = Module::eval_ast_as_new_raw(rhai, &mut Scope::new(), global, &ast);
        self.under_way.borrow_mut().pop();
        let module = module.map_err(|error| {
            if error.is_catchable() {
                Box::new(EvalAltResult::ErrorInModule(name, error, position))
            } else {
                error
            }
        })?;

        let names = ast.iter_functions().map(|function| function.name);
        let closures: Vec<&str> = names
            .filter(|name| name.starts_with(CLOSURE_PREFIX))
            .collect();
        if !closures.is_empty() {
            let mut functions = module.clone();
            for (exported, _) in module.iter_var() {
                functions.set_var(exported, ());
            }
            functions.build_index();
            let functions = Rc::new(functions);
            for closure in closures {
                self.functions
                    .borrow_mut()
                    .insert(closure.to_owned(), Rc::clone(&functions));
            }
        }
        Ok(Rc::new(module))
    }

    /// Calls a closure that Rhai cannot find because it was made in another file.
    pub fn call_closure(
        &self,
        context: &mut EvalContext,
        name: &str,
        arguments: &mut [&mut Dynamic],
        is_method: bool,
    ) -> Result<Option<Dynamic>, Box<EvalAltResult>> {
        let count = arguments.len() - usize::from(is_method);
        let home = self.functions.borrow().get(name).cloned();
        let Some(home) = home.filter(|file| file.get_script_fn(name, count).is_some()) else {
            return Ok(None);
        };
        let mut frame = context
            .new_frame()
            .with_new_caching_layer()
            .with_namespace(home);
        frame
            .call_fn_raw(name, is_method, is_method, arguments)
            .map(Some)
    }

    /// Lets go of the files' constants.
    pub fn release(&self) {
        self.functions.take();
    }
}
