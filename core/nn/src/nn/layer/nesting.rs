//! Layers inside layers: walking them, and bounding their depth.

use alloc::{collections::BTreeSet, rc::Rc, vec, vec::Vec};

use super::{Body, Layer, definition::Stock};
use crate::{Result, collect::sorted_by};

/// Layers may wrap or contain each other this deep, which bounds the recursion of a forward pass.
const MAX_NESTING: usize = 32;

impl Layer {
    /// The layer that this one wraps.
    pub(crate) fn inner(&self) -> Option<&Self> {
        self.definition()?.inner()
    }

    fn children(&self) -> Vec<Self> {
        if let Body::Network(network) = &self.0.body {
            network.layers()
        } else {
            let mut children = self.definition().map_or(Vec::new(), Stock::parts);
            children.extend(self.inner().cloned());
            children.extend(
                self.built()
                    .iter()
                    .flat_map(|(builder, _)| builder.activations.clone()),
            );
            children
        }
    }

    pub(crate) fn identity(&self) -> usize {
        Rc::as_ptr(&self.0).addr()
    }

    /// This layer and those inside it, each once, parents first.
    pub(crate) fn flatten(&self) -> Vec<Self> {
        let mut all = Vec::new();
        let mut seen = BTreeSet::new();
        let mut pending = vec![self.clone()];
        while let Some(layer) = pending.pop() {
            if seen.insert(layer.identity()) {
                pending.extend(layer.children().into_iter().rev());
                all.push(layer);
            }
        }
        all
    }

    pub(in crate::nn) fn check_nesting(&self) -> Result<()> {
        let mut level = self.children();
        for _ in 0..MAX_NESTING {
            if level.is_empty() {
                return Ok(());
            }
            level = sorted_by(level.iter().flat_map(Self::children), Self::identity);
            level.dedup();
        }
        bail!(
            Argument,
            "models and wrappers may be nested at most {MAX_NESTING} deep"
        )
    }
}
