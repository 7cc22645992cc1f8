//! An image's file: PNG, JPEG, WebP or GIF, told by its first bytes and not by its name.

use std::fmt;
use std::io::Cursor;
use std::panic::{UnwindSafe, catch_unwind};
use std::sync::Arc;

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::{ImageSize, Pixels};

pub const MAX_BYTES: usize = 32 << 20;
/// A little more than a phone's largest photograph.
pub const MAX_PIXELS: usize = 120_000_000;
/// The longest side that a JPEG can have. Resampling a far longer one would take more memory than its pixels do.
const MAX_SIDE: usize = 65_535;
/// [`MAX_PIXELS`] at 8 bits a channel. An image of 16 may have half as many.
const MAX_DECODED_BYTES: u64 = 4 * MAX_PIXELS as u64;

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("it is not a PNG, JPEG, WebP or GIF file. Save it as one of those")]
    UnknownFormat,
    #[error("it has more than {} MiB. Scale it down, or save it as a JPEG", MAX_BYTES >> 20)]
    TooManyBytes,
    #[error("it has {} by {} pixels, and the limit is {most} in all, or {MAX_SIDE} on a side. Scale it down", size.width, size.height)]
    TooManyPixels { size: ImageSize, most: usize },
    #[error("it cannot be read ({0}). Save it again, and send all of it")]
    Damaged(String),
}

/// A file whose header is sound and within the limits. Clones share its bytes.
#[derive(Clone)]
pub struct Image {
    bytes: Arc<Vec<u8>>,
    format: ImageFormat,
    color: ColorType,
    orientation: Orientation,
    size: ImageSize,
}

impl Image {
    /// Reads only the header.
    pub fn new(bytes: Vec<u8>) -> Result<Self, Error> {
        use ImageFormat::{Gif, Jpeg, Png, WebP};
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        if bytes.len() > MAX_BYTES {
            return Err(Error::TooManyBytes);
        }
        let format =
            image::guess_format(&bytes).ok().filter(|format| [Png, Jpeg, WebP, Gif].contains(format));
        let format = format.ok_or(Error::UnknownFormat)?;
        let ((width, height), color, orientation) = guarded(|| {
            let mut decoder = decoder(&bytes, format)?;
            // Viewers show a photograph whose tags are damaged.
            let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
            Ok((decoder.dimensions(), decoder.color_type(), orientation))
        })?;
        let is_turned = [Rotate90, Rotate270, Rotate90FlipH, Rotate270FlipH].contains(&orientation);
        let [width, height] = if is_turned { [height, width] } else { [width, height] };
        let size = ImageSize { width: width as usize, height: height as usize };
        let most = MAX_PIXELS.min((MAX_DECODED_BYTES / u64::from(color.bytes_per_pixel())) as usize);
        match size.area() {
            0 => Err(Error::Damaged("it has no pixels".to_owned())),
            area if area > most || size.width.max(size.height) > MAX_SIDE => {
                Err(Error::TooManyPixels { size, most })
            }
            _ => Ok(Self { bytes: Arc::new(bytes), format, color, orientation, size }),
        }
    }

    /// As it is shown, after the rotation that its tags ask for.
    pub fn size(&self) -> ImageSize {
        self.size
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The most memory that [`Image::decode`] takes at any moment, its result included.
    pub fn decoding_bytes(&self) -> usize {
        /// The marker of a progressive frame, all of whose coefficients are held at once.
        const PROGRESSIVE: [u8; 2] = [0xff, 0xc2];
        let decoded = usize::from(self.color.bytes_per_pixel());
        let in_decoder = match self.format {
            ImageFormat::Jpeg if self.bytes.array_windows().any(|pair| *pair == PROGRESSIVE) => 8,
            ImageFormat::Jpeg | ImageFormat::Png => 0,
            _ => 8,
        };
        let turned = if self.orientation == Orientation::NoTransforms { 0 } else { decoded };
        let converted = if matches!(self.color, ColorType::Rgb8 | ColorType::Rgba8) { 0 } else { 4 };
        // Each of those copies is freed before the next is made. A decoder may copy the file too.
        self.size.area() * (decoded + in_decoder.max(turned).max(converted)) + self.bytes.len()
    }

    /// An animation gives its first frame.
    pub fn decode(&self) -> Result<Pixels, Error> {
        let mut image = guarded(|| DynamicImage::from_decoder(decoder(&self.bytes, self.format)?))?;
        image.apply_orientation(self.orientation);
        Ok(Pixels::flatten(image))
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?} of {} by {}", self.format, self.size.width, self.size.height)
    }
}

fn decoder(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder, ImageError> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    reader.limits(limits);
    reader.into_decoder()
}

/// The decoders are other people's, and read what strangers send.
fn guarded<T>(read: impl FnOnce() -> Result<T, ImageError> + UnwindSafe) -> Result<T, Error> {
    match catch_unwind(read) {
        Ok(outcome) => outcome.map_err(|error| Error::Damaged(error.to_string())),
        Err(_) => Err(Error::Damaged("its decoder gave up".to_owned())),
    }
}
