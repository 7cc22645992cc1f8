//! Gives a prompt's images their tokens, and decodes them.
//! Invariant: the headers alone decide the tokens, so a prompt that is too long is refused before any decoding.

use std::iter::{repeat_n, zip};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hf2q_models::towers::ImageTokens;
use hf2q_state::Salt;
use hf2q_text::{ImageSpelling, Tokenizer};
use hf2q_vision::{CellGrid, Image, ImageSize, Patching};
use sha2::{Digest, Sha256};

use super::prompt_images::Picture;
use super::recent::Recent;
use super::{MAX_IMAGES, MAX_PROMPT_PIXELS, Projector, ProjectorError, PromptImageError, PromptImages};
use crate::Size;

/// Each turn of a conversation brings all its images again. This many bytes of them need no decoding.
const RECENT_BYTES: usize = 256 << 20;
const RECENT_IMAGES: usize = 64;

pub(crate) struct ImagePreprocessor {
    patching: Patching,
    image_tokens: ImageTokens,
    markers: MarkerIds,
    spelling: ImageSpelling,
    /// Tells this projector from others in a cache that outlives the process.
    identity: [u8; 16],
    recent: Mutex<Recent<Arc<Picture>>>,
    /// A large image takes hundreds of megabytes until it is resized, so they take turns.
    decoding: Mutex<()>,
    /// The memory that one may take meanwhile.
    decoding_room: u64,
}

/// The ids of the tokens in [`ImageTokens`].
#[derive(Clone, Copy)]
struct MarkerIds {
    open: Option<u32>,
    placeholder: u32,
    close: u32,
    row_break: Option<u32>,
}

/// An image's place in a prompt.
pub(crate) struct PlacedImage {
    nth: usize,
    first: usize,
    grid: CellGrid,
}

fn locked<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ImagePreprocessor {
    pub fn new(
        projector: &Projector,
        tokenizer: &Tokenizer,
        identity: [u8; 16],
    ) -> Result<Self, ProjectorError> {
        let image_tokens = projector.tower.reading;
        let id = |text: &str| {
            let reason = format!("the model's vocabulary lacks {text}");
            tokenizer
                .marker_id(text)
                .ok_or_else(|| ProjectorError::Foreign { path: projector.file.path().to_owned(), reason })
        };
        let ImageTokens { open, placeholders, close, row_break, padding, .. } = image_tokens;
        let placeholder = *placeholders.iter().find(|text| id(text).is_ok()).unwrap_or(&placeholders[0]);
        let markers = MarkerIds {
            open: open.map(id).transpose()?,
            placeholder: id(placeholder)?,
            close: id(close)?,
            row_break: row_break.map(id).transpose()?,
        };
        let spelling = match open.zip(padding) {
            Some((open, padding)) => ImageSpelling {
                in_template: open.to_owned(),
                in_prompt: [padding, open, placeholder, close, padding].concat(),
            },
            None => ImageSpelling { in_template: placeholder.to_owned(), in_prompt: placeholder.to_owned() },
        };
        let recent = Mutex::new(Recent::new(Self::recent_bytes(&projector.patching)));
        Ok(Self {
            patching: projector.patching,
            image_tokens,
            markers,
            spelling,
            identity,
            recent,
            decoding: Mutex::default(),
            decoding_room: u64::MAX,
        })
    }

    /// The same preprocessor, which refuses an image that takes more than this to decode.
    pub fn with_decoding_room(self, decoding_room: u64) -> Self {
        Self { decoding_room, ..self }
    }

    pub fn recent_bytes(patching: &Patching) -> usize {
        RECENT_BYTES.min(RECENT_IMAGES * patching.most_cells() * patching.cell_patches() * patching.width())
    }

    pub fn spelling(&self) -> &ImageSpelling {
        &self.spelling
    }

    /// Gives each image its run of placeholders, between its markers, and moves `snapshot_points` along. `order` has the
    /// images' numbers as the prompt has them. The prompt holds one placeholder for each, or a whole run for each, or
    /// none: then they go at `front`, if that is given.
    pub fn place(
        &self,
        tokens: &mut Vec<u32>,
        snapshot_points: &mut [usize],
        front: Option<usize>,
        images: &[Image],
        order: &[usize],
    ) -> Result<Vec<PlacedImage>, PromptImageError> {
        let pixels: usize = images.iter().map(|image| image.size().area()).sum();
        if order.len().max(images.len()) > MAX_IMAGES || pixels > MAX_PROMPT_PIXELS {
            return Err(PromptImageError::TooMany);
        } else if order.iter().any(|&nth| nth >= images.len())
            || (0..images.len()).any(|nth| !order.contains(&nth))
        {
            return Err(PromptImageError::Places { places: order.len(), images: images.len() });
        }
        let MarkerIds { open, placeholder, close, row_break } = self.markers;
        let runs = self.runs(tokens, front, order.len())?;
        let mut expanded = Vec::with_capacity(tokens.len());
        let mut placed = Vec::new();
        let mut read = 0;
        let mut moves = Vec::new();
        for (run, &nth) in zip(runs, order) {
            let found = tokens[run.clone()].iter().filter(|&&token| token == placeholder).count();
            let grid = self.grid(&images[nth], found).map_err(|wanted| PromptImageError::Placeholders {
                nth,
                found,
                wanted,
            })?;
            expanded.extend(&tokens[read..run.start]);
            expanded.extend(open.filter(|open| expanded.last() != Some(open)));
            placed.push(PlacedImage { nth, first: expanded.len(), grid });
            for row in 1..=grid.rows {
                expanded.extend(repeat_n(placeholder, grid.columns));
                if row < grid.rows {
                    expanded.extend(row_break);
                }
            }
            expanded.extend((tokens.get(run.end) != Some(&close)).then_some(close));
            moves.push((run.end, expanded.len() - run.end));
            read = run.end;
        }
        for snapshot_point in snapshot_points {
            *snapshot_point += moves.iter().rfind(|(end, _)| end <= snapshot_point).map_or(0, |(_, by)| *by);
        }
        expanded.extend(&tokens[read..]);
        *tokens = expanded;
        Ok(placed)
    }

    fn runs(
        &self,
        tokens: &[u32],
        front: Option<usize>,
        images: usize,
    ) -> Result<Vec<Range<usize>>, PromptImageError> {
        let found = || (0..tokens.len()).filter(|&index| tokens[index] == self.markers.placeholder);
        let mut runs: Vec<Range<usize>> = Vec::new();
        let count = found().count();
        for index in found() {
            let goes_on = |run: &&mut Range<usize>| match tokens[run.end..index] {
                [] => true,
                [between] => Some(between) == self.markers.row_break,
                _ => false,
            };
            match runs.last_mut().filter(goes_on) {
                Some(run) if count != images => run.end = index + 1,
                _ => runs.push(index..index + 1),
            }
        }
        match (runs.len(), front) {
            (0, Some(front)) => Ok(vec![front..front; images]),
            (places, _) if places == images => Ok(runs),
            (places, _) => Err(PromptImageError::Places { places, images }),
        }
    }

    /// A whole run may come from a processor with a smaller limit, so it decides. The error is the usual count.
    fn grid(&self, image: &Image, placeholders: usize) -> Result<CellGrid, usize> {
        let usual = self.patching.grid(image.size());
        let limited = (placeholders..self.patching.most_cells()).map(|cells| self.patching.with_cells(cells));
        let mut grids = [usual].into_iter().chain(limited.map(|patching| patching.grid(image.size())));
        grids.find(|grid| placeholders <= 1 || grid.cells() == placeholders).ok_or(usual.cells())
    }

    /// [`ImagePreprocessor::place`], for a prompt that has not come through a template.
    pub fn place_in_raw(
        &self,
        tokens: &mut Vec<u32>,
        tokenizer: &Tokenizer,
        images: &[Image],
        marked: Vec<usize>,
    ) -> Result<Vec<PlacedImage>, PromptImageError> {
        let order = if marked.is_empty() { (0..images.len()).collect() } else { marked };
        let front = usize::from(tokenizer.bos_to_add().is_some_and(|bos| tokens.first() == Some(&bos)));
        self.place(tokens, &mut [], Some(front), images, &order)
    }

    /// The salt keeps the time of one client's request from telling that another has sent the same image.
    pub fn decode(
        &self,
        images: &[Image],
        placed: &[PlacedImage],
        salt: Salt,
    ) -> Result<PromptImages, PromptImageError> {
        for &PlacedImage { nth, grid, .. } in placed {
            self.check_room(nth, &images[nth], grid)?;
        }
        let mut pictures = Vec::new();
        for &PlacedImage { nth, first, grid } in placed {
            let picture = self.picture(&images[nth], grid, salt);
            pictures.push((first, picture.map_err(|source| PromptImageError::Unreadable { nth, source })?));
        }
        Ok(PromptImages::new(self.image_tokens, pictures.into_iter()))
    }

    fn check_room(&self, nth: usize, image: &Image, grid: CellGrid) -> Result<(), PromptImageError> {
        let needed = Size(self.patching.peak_bytes(image, grid) as u64);
        let available = Size(self.decoding_room);
        if needed <= available {
            return Ok(());
        }
        let ImageSize { width, height } = image.size();
        Err(PromptImageError::OutOfMemory { nth, width, height, needed, available })
    }

    fn picture(&self, image: &Image, grid: CellGrid, salt: Salt) -> Result<Arc<Picture>, hf2q_vision::Error> {
        // No salt adds no bytes, so that the saved cache keeps its names.
        let salt = if salt == Salt::default() { Vec::new() } else { salt.bytes().to_vec() };
        let digest = |content: &[u8]| -> [u8; 32] {
            let sides = [grid.rows, grid.columns].map(|side| (side as u64).to_le_bytes());
            Sha256::new()
                .chain_update(&salt)
                .chain_update(self.identity)
                .chain_update(sides.as_flattened())
                .chain_update(content)
                .finalize()
                .into()
        };
        let file = digest(image.bytes());
        if let Some(picture) = locked(&self.recent).get(&file) {
            return Ok(picture);
        }
        let pixels = {
            let _turn = locked(&self.decoding);
            self.patching.pixels(image, grid)?
        };
        let picture = Arc::new(Picture { digest: digest(pixels.rgb()), grid, pixels });
        locked(&self.recent).put(file, picture.pixels.rgb().len(), picture.clone());
        Ok(picture)
    }
}
