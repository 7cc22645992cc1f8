//! An image as every tower starts from it: upright, opaque, and 8 bits a channel.

use image::DynamicImage;

pub(crate) const CHANNELS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSize {
    pub width: usize,
    pub height: usize,
}

impl ImageSize {
    pub fn area(self) -> usize {
        self.width.saturating_mul(self.height)
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Pixels {
    pub(crate) size: ImageSize,
    pub(crate) rgb: Vec<u8>,
}

impl Pixels {
    /// What is transparent shows white, as on a page.
    pub(crate) fn flatten(image: DynamicImage) -> Self {
        let size = ImageSize { width: image.width() as usize, height: image.height() as usize };
        if !image.color().has_alpha() {
            return Self { size, rgb: image.into_rgb8().into_raw() };
        }
        let mut bytes = image.into_rgba8().into_raw();
        for pixel in 0..size.area() {
            let alpha = u32::from(bytes[4 * pixel + 3]);
            for channel in 0..CHANNELS {
                let shown = u32::from(bytes[4 * pixel + channel]) * alpha + 255 * (255 - alpha);
                bytes[CHANNELS * pixel + channel] = ((shown + 127) / 255) as u8;
            }
        }
        bytes.truncate(CHANNELS * size.area());
        bytes.shrink_to_fit();
        Self { size, rgb: bytes }
    }

    pub fn size(&self) -> ImageSize {
        self.size
    }

    /// Red, green and blue for each pixel, row by row.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }
}
