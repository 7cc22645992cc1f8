//! Metal. Only type checks have seen this file.

use std::ffi::c_void;
use std::ptr::NonNull;

use objc2_metal::{MTLDevice, MTLResourceOptions};
use wgpu::hal::api::Metal;
use wgpu::{Adapter, Buffer, Device, DeviceDescriptor, DeviceType, Queue};

use super::Pages;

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
