//! Published shapes against the count of values in transformers' text model of each, buffers included.

use hf2q_models::{TensorRole, describe_checkpoint};

use crate::tiny::CHECKS;

#[test]
fn published_shapes_have_their_counts_of_parameters() {
    for (name, published) in CHECKS.values().flat_map(|checks| &checks.published) {
        let specs = describe_checkpoint(&published.config, None, None).unwrap().specs;
        let trained = specs.iter().filter(|spec| spec.role != TensorRole::Constant);
        let parameters: usize = trained.map(|spec| spec.height() * spec.width()).sum();
        assert_eq!(parameters, published.parameters, "{name}");
    }
}
