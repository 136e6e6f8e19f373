//! LoRA: training low-rank changes to a model's kernels, with the rest of it frozen.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    format,
    string::String,
    vec::Vec,
};

use super::{
    Body, Layer,
    builder::Role,
    kernel::{Adapter, Kernel},
};
use crate::{
    Result, Tensor, Variable,
    collect::TryVec,
    config::{Setting, Value, nearest},
    ext::{EngineExt, VariableExt},
    nn::Saved,
};

/// The version of what [`Layer::save_lora`] gives.
const VERSION: usize = 1;
/// What attention's query and value projections are called, here and in published checkpoints.
const USUAL_TARGETS: [&str; 7] = [
    "query", "value", "q_proj", "v_proj", "q_lin", "v_lin", "c_attn",
];
/// What a new head is called in published checkpoints.
const USUAL_HEADS: [&str; 3] = ["classifier", "pre_classifier", "score"];

/// The options of [`Layer::enable_lora`].
///
/// A name in them selects each layer that has it as a whole or between dots, with all that is inside
/// that layer. The projections of an attention layer are `query`, `key`, `value` and `output`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lora {
    rank: usize,
    alpha: f64,
    targets: Option<Vec<String>>,
    modules_to_save: Option<Vec<String>>,
}

impl Lora {
    /// Adapters of this rank.
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            alpha: rank as f64,
            targets: None,
            modules_to_save: None,
        }
    }

    /// An adapter's product is scaled by `alpha / rank`. By default that is one.
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.alpha = alpha;
        self
    }

    /// What gets adapters. By default attention's queries and values, or in a model without attention
    /// every dense layer and convolution.
    pub fn targets(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.targets = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// The layers that are not frozen. By default `classifier`, `pre_classifier` and `score`.
    pub fn modules_to_save(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.modules_to_save = Some(names.into_iter().map(Into::into).collect());
        self
    }
}

/// A kernel, and where it is.
struct Site {
    layer: Layer,
    kernel: Kernel,
    /// The layer's name, and after a dot the projection's if it has several.
    path: String,
}

fn selects(name: &str, path: &str) -> bool {
    format!(".{path}.").contains(&format!(".{name}."))
}

impl Layer {
    /// Freezes it, and gives its kernels low-rank adapters to train in their place. Its outputs do not
    /// change until they are trained.
    ///
    /// ```
    /// # use nnscript_nn::{nn::Lora, prelude::*};
    /// let model = Model::sequential(&Engine::cpu(), [64]).add(Dense::new(64)).build()?;
    /// model.enable_lora(&Lora::new(4).alpha(8.0))?;
    /// let shapes = Vec::from_iter(model.trainable_weights().iter().map(Variable::shape));
    /// assert_eq!(shapes, [[64, 4], [4, 64]]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn enable_lora(&self, options: &Lora) -> Result<()> {
        let &Lora { rank, alpha, .. } = options;
        ensure!(
            rank > 0 && alpha > 0.0 && alpha.is_finite(),
            Argument,
            "LoRA needs a rank and an alpha above zero, not {rank} and {alpha}"
        );
        let mut sites = self.sites()?;
        ensure!(
            sites.iter().all(|site| site.kernel.adapter().is_none()),
            Argument,
            "{self:?} has adapters already";
            "merge_lora adds them to the kernels, after which it can have new ones"
        );
        let unfrozen = match &options.modules_to_save {
            Some(names) => {
                let unknown = names
                    .iter()
                    .find(|name| self.named_layers(&[name]).is_empty());
                if let Some(name) = unknown {
                    bail!(
                        Argument,
                        "modules_to_save has {name:?}, but no layer of {self:?} has that name"
                    );
                }
                self.named_layers(names)
            }
            None => self.named_layers(&USUAL_HEADS),
        };
        let whole = |site: &Site| unfrozen.contains(&site.layer.identity());
        // A head that is asked for by name gets an adapter after all.
        if options.targets.is_none() || options.modules_to_save.is_some() {
            sites.retain(|site| !whole(site));
        }
        let targets = self.choose(&sites, options.targets.as_deref())?;
        let adapter =
            |site: &Site| Ok((site.kernel.clone(), site.kernel.new_adapter(rank, alpha)?));
        self.put_on(targets.into_iter().map(adapter).try_vec()?, &unfrozen);
        Ok(())
    }

    /// Every kernel inside it that can take an adapter. There must be one.
    fn sites(&self) -> Result<Vec<Site>> {
        let mut sites = Vec::new();
        for layer in self.flatten() {
            for kernel in layer.kernels() {
                let is_it = |variable: &Variable| variable.identity() == kernel.variable.identity();
                let own = layer
                    .own_weights()
                    .iter()
                    .find(|weight| is_it(&weight.variable));
                let path = match own.and_then(|weight| weight.name.strip_suffix(" kernel")) {
                    Some(projection) => format!("{}.{projection}", layer.name()),
                    None => layer.name(),
                };
                sites.push(Site {
                    layer: layer.clone(),
                    kernel: kernel.clone(),
                    path,
                });
            }
        }
        ensure!(
            !sites.is_empty(),
            Argument,
            "{self:?} has no kernel for LoRA to adapt";
            "it takes dense layers, convolutions and attention, once they have seen an input"
        );
        Ok(sites)
    }

    /// The identities of the layers that `names` select.
    fn named_layers(&self, names: &[impl AsRef<str>]) -> BTreeSet<usize> {
        let is_named = |layer: &Self| {
            names
                .iter()
                .any(|name| selects(name.as_ref(), &layer.name()))
        };
        let named = self.flatten().into_iter().filter(is_named);
        named
            .flat_map(|layer| layer.flatten())
            .map(|layer| layer.identity())
            .collect()
    }

    fn choose<'a>(&self, sites: &'a [Site], targets: Option<&[String]>) -> Result<Vec<&'a Site>> {
        let selected = |names: &[&str]| {
            let layers = self.named_layers(names);
            let is_selected = |site: &&Site| {
                layers.contains(&site.layer.identity())
                    || names.iter().any(|name| selects(name, &site.path))
            };
            Vec::from_iter(sites.iter().filter(is_selected))
        };
        let names = targets.map(|names| Vec::from_iter(names.iter().map(String::as_str)));
        if let Some(name) = names
            .iter()
            .flatten()
            .find(|name| selected(&[name]).is_empty())
        {
            let words =
                BTreeSet::from_iter(sites.iter().filter_map(|site| site.path.rsplit('.').next()));
            let help = match nearest(name, words.iter().copied()) {
                Some(near) => format!("did you mean {near:?}?"),
                None => format!(
                    "the kernels' names end in {:?}",
                    Vec::from_iter(words.iter().take(20))
                ),
            };
            bail!(Argument, "the LoRA target {name:?} selects no kernel of {self:?}"; "{help}");
        }
        let mut chosen = selected(names.as_deref().unwrap_or(&USUAL_TARGETS));
        if names.is_none() && chosen.is_empty() {
            chosen.extend(sites);
        }
        ensure!(
            !chosen.is_empty(),
            Argument,
            "no kernel of {self:?} is left for LoRA to adapt";
            "name some in targets"
        );
        Ok(chosen)
    }

    /// Gives kernels their adapters, and freezes all else but the `unfrozen` layers.
    fn put_on(&self, adapters: Vec<(Kernel, Adapter)>, unfrozen: &BTreeSet<usize>) {
        for (kernel, adapter) in adapters {
            kernel.set_adapter(Some(adapter));
        }
        for layer in self.flatten() {
            layer.revise();
            let is_adapted = layer.adapter_weights().next().is_some();
            if !is_adapted
                && (unfrozen.contains(&layer.identity()) || layer.base_weights().is_empty())
            {
                continue;
            }
            layer.0.trainable.set(is_adapted);
            for weight in layer.own_weights() {
                weight.variable.set_trainable(false);
            }
        }
    }

    /// Its weights, without adapters and without those of the layers inside it.
    pub(crate) fn base_weights(&self) -> Vec<Variable> {
        let own = self
            .own_weights()
            .iter()
            .filter(|it| matches!(it.role, Role::Trained(_) | Role::Statistic));
        let mut weights = Vec::from_iter(own.map(|weight| weight.variable.clone()));
        weights.append(&mut match &self.0.body {
            Body::Network(network) => network.variables(),
            Body::Single { definition, .. } => definition.variables(),
        });
        weights
    }

    fn adapted_sites(&self) -> Result<Vec<(Site, Adapter)>> {
        let with_adapter = |site: Site| site.kernel.adapter().map(|adapter| (site, adapter));
        let sites = Vec::from_iter(self.sites()?.into_iter().filter_map(with_adapter));
        ensure!(!sites.is_empty(), Argument, "{self:?} has no adapters"; "call enable_lora first");
        Ok(sites)
    }

    /// Adds each adapter to its kernel and lets it go. The weights stay frozen until
    /// [`set_trainable`](Self::set_trainable).
    pub fn merge_lora(&self) -> Result<()> {
        for (Site { layer, kernel, .. }, _) in self.adapted_sites()? {
            kernel.variable.assign(&kernel.value()?)?;
            kernel.set_adapter(None);
            layer.0.trainable.set(false);
            layer.revise();
        }
        Ok(())
    }

    /// Each weight with its layer, under a name that it has in any model that is built the same way.
    fn weights_by_name(&self) -> Vec<(String, Self, Variable)> {
        let mut uses = BTreeMap::<String, usize>::new();
        let mut seen = BTreeSet::new();
        let mut all = Vec::new();
        // Inner layers come first, so that a variable goes with the layer that declared it.
        for layer in self.flatten().into_iter().rev() {
            for variable in layer
                .base_weights()
                .into_iter()
                .filter(|it| seen.insert(it.identity()))
            {
                let name = variable
                    .name()
                    .as_deref()
                    .unwrap_or("variable")
                    .replace('#', "_");
                let uses = uses.entry(name.clone()).or_default();
                *uses += 1;
                let name = if *uses == 1 {
                    name
                } else {
                    format!("{name}#{uses}")
                };
                all.push((name, layer.clone(), variable));
            }
        }
        all
    }

    /// Its adapters, and the weights of the layers that are not frozen.
    pub fn save_lora(&self) -> Result<Saved> {
        let sites = self.adapted_sites()?;
        let adapters = BTreeMap::from_iter(
            sites
                .iter()
                .map(|(site, it)| (site.kernel.variable.identity(), it)),
        );
        let mut tensors = Vec::new();
        let mut alphas = Vec::new();
        for (name, layer, variable) in self.weights_by_name() {
            if let Some(Adapter { a, b, alpha }) = adapters.get(&variable.identity()) {
                tensors.push((format!("{name}#a"), a.value()?));
                tensors.push((format!("{name}#b"), b.value()?));
                alphas.push((name.clone(), alpha.to_value()));
            }
            if layer.trainable()
                && (variable.trainable() || layer.adapter_weights().next().is_none())
            {
                tensors.push((name, variable.value()?));
            }
        }
        let lora = Value::map([
            ("version", VERSION.to_value()),
            ("alphas", Value::Map(alphas)),
        ]);
        Ok(Saved {
            config: Value::map([("lora", lora)]),
            tensors,
        })
    }

    /// Takes what [`save_lora`](Self::save_lora) gave, in place of any adapters that it has, and is frozen as
    /// by [`enable_lora`](Self::enable_lora). If they do not suit it, nothing is changed.
    pub fn load_lora(&self, saved: Saved) -> Result<()> {
        let Some(lora) = saved.config.get("lora") else {
            bail!(
                File,
                "it holds no LoRA adapters";
                "save_lora_weights writes them, and load_weights takes a whole model"
            );
        };
        let version: usize = lora.field("version")?;
        ensure!(
            version <= VERSION,
            File,
            "its format version is {version}, and this nnscript reads up to {VERSION}";
            "use a newer nnscript"
        );
        let Value::Map(alphas) = lora.field("alphas")? else {
            bail!(File, "its alphas are no map");
        };
        let sites = self.sites()?;
        let kernels = BTreeMap::from_iter(
            sites
                .iter()
                .map(|site| (site.kernel.variable.identity(), &site.kernel)),
        );
        let weights = self.weights_by_name().into_iter();
        let weights =
            BTreeMap::from_iter(weights.map(|(name, layer, variable)| (name, (layer, variable))));
        let lacks = |name: &str| {
            error!(
                Shape,
                "{self:?} has no weight {name:?} to take it";
                "load adapters into the model that they were trained on"
            )
        };
        let mut tensors = BTreeMap::<String, Tensor>::from_iter(saved.tensors);
        for tensor in tensors.values() {
            sites[0]
                .kernel
                .variable
                .engine()
                .check_owns(tensor.engine())?;
        }

        let mut adapters = Vec::new();
        for (name, alpha) in &alphas {
            let kernel = weights
                .get(name)
                .and_then(|(_, variable)| kernels.get(&variable.identity()));
            let kernel = *kernel.ok_or_else(|| lacks(name))?;
            let [a, b] =
                ["a", "b"].map(|factor| match tensors.remove(&format!("{name}#{factor}")) {
                    Some(tensor) => Variable::adopting(&tensor),
                    None => Err(error!(File, "half of the adapter of {name:?} is missing")),
                });
            let adapter = Adapter {
                a: a?,
                b: b?,
                alpha: f64::from_value(alpha)?,
            };
            kernel.check(&adapter)?;
            adapters.push((kernel.clone(), adapter));
        }
        let mut unfrozen = BTreeSet::new();
        for (name, tensor) in &tensors {
            let (layer, variable) = weights.get(name).ok_or_else(|| lacks(name))?;
            ensure!(
                variable.shape() == tensor.shape(),
                Shape,
                "the model has {variable:?}, but the stored one has shape {}",
                tensor.shape()
            );
            unfrozen.insert(layer.identity());
        }

        for (name, tensor) in &tensors {
            weights[name].1.assign(tensor)?;
        }
        for site in &sites {
            site.kernel.set_adapter(None);
        }
        self.put_on(adapters, &unfrozen);
        Ok(())
    }
}
