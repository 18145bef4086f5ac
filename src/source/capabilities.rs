//! The capabilities of the calling thread.

use std::io;

/// The numbers of `linux/capability.h`.
pub const DAC_READ_SEARCH: u32 = 2;
pub const SYS_PTRACE: u32 = 19;
pub const SYS_ADMIN: u32 = 21;
pub const PERFMON: u32 = 38;
pub const CHECKPOINT_RESTORE: u32 = 40;

const VERSION_3: u32 = 0x2008_0522;

/// As the kernel lays them out: the effective, permitted and inheritable sets, for each 32 capabilities.
#[derive(Clone, Copy, Default)]
pub struct Capabilities([[u32; 3]; 2]);

impl Capabilities {
    pub fn own() -> io::Result<Self> {
        let mut own = Self::default();
        own.call(libc::SYS_capget).map(|()| own)
    }

    pub fn apply(mut self) -> io::Result<()> {
        self.call(libc::SYS_capset)
    }

    pub fn has(self, capability: u32) -> bool {
        self.0[capability as usize / 32][0] >> (capability % 32) & 1 == 1
    }

    /// With `capability` still permitted, but not in effect.
    pub fn suspending(mut self, capability: u32) -> Self {
        self.0[capability as usize / 32][0] &= !(1 << (capability % 32));
        self
    }

    pub fn without(mut self, capability: u32) -> Self {
        self.0[capability as usize / 32].iter_mut().for_each(|set| *set &= !(1 << (capability % 32)));
        self
    }

    fn call(&mut self, number: libc::c_long) -> io::Result<()> {
        let mut header = [VERSION_3, 0];
        // SAFETY: the header and the sets have the layout of version 3, and outlive the call.
        let result = unsafe { libc::syscall(number, header.as_mut_ptr(), self.0.as_mut_ptr()) };
        Ok(nix::errno::Errno::result(result).map(drop)?)
    }
}
