//! Replaying a plan as one CUDA graph.
//!
//! The graph is built from the launches themselves, and each node waits only for those whose memory it shares. Nothing
//! is captured, so no other use of the GPU can spoil it, and when a tensor moves only the nodes that read it are
//! updated.

use std::ptr::null_mut;
use std::rc::Rc;

use cust::sys::{self, CUgraph, CUgraphExec, CUgraphNode};
use nnscript_engine::Result;
use nnscript_engine::backend::{Address, Replay};

use crate::driver::Outcome;
use crate::gpu::{Gpu, Ready};
use crate::schedule::{Node, schedule};

pub struct Graph {
    built: Option<Built>,
    /// From the first run on. Which launches share memory is the same wherever a plan's tensors lie.
    nodes: Option<Vec<Node>>,
    gpu: Rc<Gpu>,
}

/// A graph, and the launches and the memory that it now stands for.
struct Built {
    graph: CUgraph,
    executable: CUgraphExec,
    nodes: Vec<CUgraphNode>,
    launches: Vec<Ready>,
    may_fault: bool,
    addresses: Vec<Address>,
    arena: Address,
}

impl Graph {
    pub fn new(gpu: Rc<Gpu>) -> Self {
        Self {
            built: None,
            nodes: None,
            gpu,
        }
    }

    /// Records the launches of `kernels` without running any, so that a kernel which fails to load
    /// leaves no step half done.
    fn collect(&mut self, kernels: &dyn Fn() -> Result<()>) -> Result<Vec<Ready>> {
        self.gpu.collected.replace(Some(Vec::new()));
        let outcome = kernels();
        let launches = self.gpu.collected.take().unwrap_or_default();
        outcome?;
        let nodes = self.nodes.get_or_insert_with(|| schedule(&launches));
        self.gpu
            .load(nodes.iter().map(|node| node.launch(&launches)).collect())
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
        let built = match self.built.take() {
            Some(built) if built.arena == arena && built.addresses == addresses => built,
            known => {
                let is_first_run = self.nodes.is_none();
                let launches = self.collect(kernels)?;
                // A plan that runs once is not worth a graph.
                if is_first_run || launches.is_empty() {
                    // SAFETY: `kernels` has just bound these launches to the plan's memory, which is reused only in the
                    // stream's order.
                    return launches
                        .iter()
                        .try_for_each(|launch| unsafe { self.gpu.launch(launch) });
                }
                let mut built = match known {
                    Some(built) => built.updated(launches),
                    None => Built::new(launches, self.nodes.as_deref().unwrap_or_default()),
                }?;
                built.addresses = addresses.into();
                built.arena = arena;
                built
            }
        };
        let built = self.built.insert(built);
        self.gpu.start(built.may_fault)?;
        // SAFETY: the nodes are the launches that `kernels` would make on this memory.
        unsafe { sys::cuGraphLaunch(built.executable, self.gpu.stream.as_inner()) }.checked()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.built.is_some() {
            // The built is destroyed next, in its own context.
            let _ = self.gpu.enter();
        }
    }
}

impl Built {
    fn new(launches: Vec<Ready>, schedule: &[Node]) -> Result<Self> {
        let mut built = Self {
            graph: null_mut(),
            executable: null_mut(),
            nodes: Vec::with_capacity(launches.len()),
            may_fault: launches.iter().any(|ready| ready.launch.may_fault),
            launches,
            addresses: Vec::new(),
            arena: null_mut(),
        };
        // SAFETY: each handle is written before it is used, and the driver copies each description.
        unsafe {
            sys::cuGraphCreate(&mut built.graph, 0).checked()?;
            for (launch, scheduled) in built.launches.iter().zip(schedule) {
                let mut node = null_mut();
                let after =
                    Vec::from_iter(scheduled.after.iter().map(|&earlier| built.nodes[earlier]));
                let first = if after.is_empty() {
                    std::ptr::null()
                } else {
                    after.as_ptr()
                };
                launch
                    .with_node_params(|launch| {
                        sys::cuGraphAddKernelNode(
                            &mut node,
                            built.graph,
                            first,
                            after.len(),
                            launch,
                        )
                    })
                    .checked()?;
                built.nodes.push(node);
            }
            let mut executable = null_mut();
            sys::cuGraphInstantiateWithFlags(&mut executable, built.graph, 0).checked()?;
            built.executable = executable;
        }
        Ok(built)
    }

    /// The same launches on other memory. Runs that were already started are not affected.
    fn updated(mut self, launches: Vec<Ready>) -> Result<Self> {
        for ((&node, old), new) in self.nodes.iter().zip(&self.launches).zip(&launches) {
            if old.launch.argument != new.launch.argument {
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

impl Drop for Built {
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
