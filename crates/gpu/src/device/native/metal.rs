//! Metal. Only type checks have seen this file.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_metal::{MTLDevice, MTLGPUFamily, MTLResidencySet, MTLResidencySetDescriptor, MTLResourceOptions};
use wgpu::hal::api::Metal;
use wgpu::{Adapter, Buffer, Device, DeviceDescriptor, DeviceType, Queue};

use super::{Pages, Pinned, Side};
use crate::device::residency::ResidencySet;

/// Asks Apple's driver not to end a kernel merely because the display is waiting. It reads this when it is loaded.
pub fn prepare() {
    const RELAXED_WATCHDOG: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";
    if std::env::var_os(RELAXED_WATCHDOG).is_none() {
        // SAFETY: Rust's own readers take the lock that this takes, and Apple's libc locks the environment for C's. No
        // value is replaced, so none that was given out is freed.
        unsafe { std::env::set_var(RELAXED_WATCHDOG, "1") };
    }
}

/// What Metal lets the GPU hold, which a user can raise with `iogpu.wired_limit_mb`.
pub fn heap(adapter: &Adapter) -> Option<u64> {
    // SAFETY: the device is live while `adapter` is, and the query does not change it.
    let adapter = unsafe { adapter.as_hal::<Metal>() }?;
    Some(adapter.raw_device().recommendedMaxWorkingSetSize())
}

/// Apple's GPUs have no memory but the host's.
pub fn host_heap(_: &Adapter) -> Option<u64> {
    None
}

pub fn pin(_: &Device, _bytes: u64, _: Side) -> Option<Pinned> {
    None
}

/// Metal's limit does not change with what other programs hold.
pub fn budget(_: &Adapter) -> Option<u64> {
    None
}

struct MetalSet(Retained<ProtocolObject<dyn MTLResidencySet>>);

// SAFETY: a set belongs to no thread. Once it is shared, it is only requested, under `KeepAlive`'s lock, and dropped.
unsafe impl Send for MetalSet {}
// SAFETY: as above.
unsafe impl Sync for MetalSet {}

impl ResidencySet for MetalSet {
    fn request(&self) {
        objc2::rc::autoreleasepool(|_| self.0.requestResidency());
    }
}

impl Drop for MetalSet {
    fn drop(&mut self) {
        objc2::rc::autoreleasepool(|_| {
            self.0.endResidency();
            self.0.removeAllAllocations();
            self.0.commit();
        });
    }
}

/// Residency sets came with macOS 15, and only Apple's own GPUs have them.
pub fn residency_set<'b>(
    device: &Device,
    buffers: impl Iterator<Item = &'b Buffer>,
) -> Option<Arc<dyn ResidencySet>> {
    // SAFETY: the device is live while `device` is, and is not destroyed here.
    let own = unsafe { device.as_hal::<Metal>() }?.raw_device().clone();
    if !objc2::available!(macos = 15.0) || !own.supportsFamily(MTLGPUFamily::Apple6) {
        return None;
    }
    objc2::rc::autoreleasepool(|_| {
        let set = own.newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new()).ok()?;
        for buffer in buffers {
            // SAFETY: the buffer is not destroyed here, and the set holds its own reference.
            if let Some(buffer) = unsafe { buffer.as_hal::<Metal>() } {
                set.addAllocation(ProtocolObject::from_ref(buffer.raw_handle()));
            }
        }
        set.commit();
        Some(Arc::new(MetalSet(set)) as Arc<dyn ResidencySet>)
    })
}

pub fn open(_: &Adapter, _: &DeviceDescriptor) -> Option<(Device, Queue)> {
    None
}

pub fn can_wrap(adapter: &Adapter) -> bool {
    adapter.get_info().device_type == DeviceType::IntegratedGpu
}

pub fn wrap(device: &Device, pages: Pages) -> Option<Buffer> {
    let descriptor = pages.descriptor();
    let Pages { start, bytes, owner } = pages;
    let keep = block2::RcBlock::new(move |_: NonNull<c_void>, _: usize| _ = owner.identity());
    // SAFETY: the pages are whole, and kernels only read them. Metal holds `keep`, and so their owner, for as long as
    // the buffer lives, and a weight may be dropped on any thread.
    unsafe {
        let raw =
            device.as_hal::<Metal>()?.raw_device().newBufferWithBytesNoCopy_length_options_deallocator(
                start.cast(),
                bytes,
                MTLResourceOptions::StorageModeShared,
                Some(&keep),
            )?;
        Some(
            device
                .create_buffer_from_hal::<Metal>(wgpu::hal::metal::Device::buffer_from_raw(raw), &descriptor),
        )
    }
}
