use crate::{Result, backend::*};
use alloc::boxed::Box;
/// Threads
pub trait Threads {
    /// count
    fn count(&self) -> usize;
    /// broadcast
    fn broadcast(&self, work: &(dyn Fn(usize) + Sync));
}
pub struct Cpu;
impl Cpu {
    pub fn new(_: Option<Box<dyn Threads>>) -> Self {
        Cpu
    }
}
impl Backend for Cpu {
    fn allocate(&self, _: usize) -> Option<Address> {
        None
    }
    unsafe fn free(&self, _: Address, _: usize) {}
    unsafe fn upload(&self, _: &[u8], _: Address) -> Result<()> {
        Ok(())
    }
    unsafe fn download(&self, _: Address, _: &mut [u8]) -> Result<()> {
        Ok(())
    }
    unsafe fn copy(&self, _: Address, _: Address, _: usize) -> Result<()> {
        Ok(())
    }
    fn prepare(&self, _: &Work) -> Box<dyn Kernel> {
        unimplemented!()
    }
}
