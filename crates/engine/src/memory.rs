//! Divides a device's memory among weights, buffers and pages, before anything is allocated.

use hf2q_graph::PAGE_ROWS;

/// The longest context that can be asked for. Positions and slots stay far inside 32 bits.
pub const MAX_CONTEXT: usize = 1 << 24;

pub(crate) struct Budget {
    pub available: u64,
    /// Weights, buffers, and the state that does not grow.
    pub fixed: u64,
    pub page_bytes: u64,
    /// The device's own limit.
    pub max_pages: usize,
}

impl Budget {
    pub fn bytes_for(&self, context: usize) -> u64 {
        self.fixed.saturating_add((context.div_ceil(PAGE_ROWS) as u64).saturating_mul(self.page_bytes))
    }

    pub fn longest_context(&self) -> usize {
        self.pages_that_fit() * PAGE_ROWS
    }

    /// One whole context always. Room for each further sequence to have one too is a luxury, since
    /// sequences share the pool and few run that long, so it takes at most a quarter of what is left.
    pub fn pool_pages(&self, context: usize, sequences: usize) -> usize {
        let one = context.div_ceil(PAGE_ROWS);
        one.saturating_mul(sequences).min(one + self.pages_that_fit().saturating_sub(one) / 4)
    }

    fn pages_that_fit(&self) -> usize {
        let pages = self.available.saturating_sub(self.fixed) / self.page_bytes.max(1);
        pages.min(self.max_pages.min(MAX_CONTEXT / PAGE_ROWS) as u64) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_holds_one_context_and_stays_within_memory() {
        let budget = Budget { available: 1500, fixed: 500, page_bytes: 10, max_pages: usize::MAX };
        assert_eq!(budget.longest_context(), 100 * PAGE_ROWS);
        assert_eq!(budget.bytes_for(100 * PAGE_ROWS + 1), 1510);
        assert_eq!(budget.pool_pages(2 * PAGE_ROWS, 4), 8);
        assert_eq!(budget.pool_pages(20 * PAGE_ROWS, 4), 40);
        assert_eq!(budget.pool_pages(100 * PAGE_ROWS, 4), 100);
        assert_eq!(Budget { max_pages: 3, ..budget }.longest_context(), 3 * PAGE_ROWS);
        assert_eq!(Budget { available: 400, ..budget }.longest_context(), 0);
    }
}
