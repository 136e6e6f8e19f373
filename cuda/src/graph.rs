//! Replaying a plan as one CUDA graph.
//!
//! The graph is a chain of kernel nodes, built from the launches themselves. Nothing is captured,
//! so no other use of the GPU can spoil it, and when a tensor moves only the nodes that read it are
//! updated.

use std::ptr::null_mut;
use std::rc::Rc;

use cust::sys::{self, CUgraph, CUgraphExec, CUgraphNode};
use nnscript_engine::Result;
use nnscript_engine::backend::{Address, Replay};

use crate::driver::Outcome;
use crate::gpu::{BoundLaunch, Gpu};

pub struct Graph {
    chain: Option<Chain>,
    has_run: bool,
    gpu: Rc<Gpu>,
}

/// A graph, and the launches and the memory that it now stands for.
struct Chain {
    graph: CUgraph,
    executable: CUgraphExec,
    nodes: Vec<CUgraphNode>,
    launches: Vec<BoundLaunch>,
    may_fault: bool,
    addresses: Vec<Address>,
    arena: Address,
}

impl Graph {
    pub fn new(gpu: Rc<Gpu>) -> Self {
        Self {
            chain: None,
            has_run: false,
            gpu,
        }
    }

    /// Records the launches of `kernels` without running any, so that a kernel which fails to load
    /// leaves no step half done.
    fn collect(&self, kernels: &dyn Fn() -> Result<()>) -> Result<Vec<BoundLaunch>> {
        self.gpu.collected.replace(Some(Vec::new()));
        let outcome = kernels();
        let launches = self.gpu.collected.take();
        outcome.map(|()| launches.unwrap_or_default())
    }
}

impl Replay for Graph {
    unsafe fn run(
        &mut self,
        addresses: &[Address],
        arena: Address,
        kernels: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        self.gpu.enter()?;
        // It is taken out, so that one left half updated by an error is never used again.
        let chain = match self.chain.take() {
            Some(chain) if chain.arena == arena && chain.addresses == addresses => chain,
            known => {
                let launches = self.collect(kernels)?;
                // A plan that runs once is not worth a graph.
                if !std::mem::replace(&mut self.has_run, true) || launches.is_empty() {
                    // SAFETY: `kernels` has just bound these launches to the plan's memory, and
                    // `free` waits for the stream.
                    return launches
                        .iter()
                        .try_for_each(|launch| unsafe { self.gpu.launch(launch) });
                }
                let mut chain = match known {
                    Some(chain) => chain.updated(launches),
                    None => Chain::new(launches),
                }?;
                chain.addresses = addresses.into();
                chain.arena = arena;
                chain
            }
        };
        let chain = self.chain.insert(chain);
        self.gpu.start(chain.may_fault)?;
        // SAFETY: the nodes are the launches that `kernels` would make on this memory.
        unsafe { sys::cuGraphLaunch(chain.executable, self.gpu.stream.as_inner()) }.checked()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.chain.is_some() {
            // The chain is destroyed next, in its own context.
            let _ = self.gpu.enter();
        }
    }
}

impl Chain {
    fn new(launches: Vec<BoundLaunch>) -> Result<Self> {
        let mut chain = Self {
            graph: null_mut(),
            executable: null_mut(),
            nodes: Vec::with_capacity(launches.len()),
            may_fault: launches.iter().any(|launch| launch.may_fault),
            launches,
            addresses: Vec::new(),
            arena: null_mut(),
        };
        // SAFETY: each handle is written before it is used, and the driver copies each description.
        unsafe {
            sys::cuGraphCreate(&mut chain.graph, 0).checked()?;
            for launch in &chain.launches {
                let mut node = null_mut();
                let last = chain.nodes.last();
                let (after, count) = last.map_or((std::ptr::null(), 0), |last| (last, 1));
                launch
                    .with_node_params(|launch| {
                        sys::cuGraphAddKernelNode(&mut node, chain.graph, after, count, launch)
                    })
                    .checked()?;
                chain.nodes.push(node);
            }
            let mut executable = null_mut();
            sys::cuGraphInstantiateWithFlags(&mut executable, chain.graph, 0).checked()?;
            chain.executable = executable;
        }
        Ok(chain)
    }

    /// The same launches on other memory. Runs that were already started are not affected.
    fn updated(mut self, launches: Vec<BoundLaunch>) -> Result<Self> {
        for ((&node, old), new) in self.nodes.iter().zip(&self.launches).zip(&launches) {
            if old != new {
                // SAFETY: the node is of the graph that the executable was made from.
                new.with_node_params(|launch| unsafe {
                    sys::cuGraphExecKernelNodeSetParams(self.executable, node, launch)
                })
                .checked()?;
            }
        }
        self.launches = launches;
        Ok(self)
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: nothing else has these handles, and the driver lets a running graph finish.
        unsafe {
            if !self.executable.is_null() {
                sys::cuGraphExecDestroy(self.executable);
            }
            if !self.graph.is_null() {
                sys::cuGraphDestroy(self.graph);
            }
        }
    }
}
