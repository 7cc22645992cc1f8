//! Routing, and the matmuls of the experts that it chose.

use hf2q_quant::BlockType;

use super::{Builder, Value, assert_vector};
use crate::{Key, Op, Routing, Rows, Weight};

/// Each row's experts and their shares.
#[derive(Clone, Copy)]
pub struct Route<'g> {
    value: Value<'g>,
    experts: usize,
}

impl Route<'_> {
    pub fn chosen(self) -> usize {
        self.value.width / 2
    }
}

impl<'g> Value<'g> {
    /// Routes by these logits, one for each expert.
    pub fn route(self, routing: Routing) -> Route<'g> {
        self.route_with(None, routing)
    }

    /// Takes each token's experts from its row of `table`, and only their shares from these logits.
    pub fn route_by_token(self, table: &Weight, routing: Routing) -> Route<'g> {
        let fixed = self.builder.look_up(table, Key::Token);
        fixed.assert_shape(routing.chosen, self.rows);
        self.route_with(Some(fixed), routing)
    }

    /// Sees the row as a route that was chosen elsewhere: the numbers of some of `experts`, and then their shares.
    pub fn as_route(self, experts: usize) -> Route<'g> {
        Route { value: self, experts }
    }

    fn route_with(self, fixed: Option<Self>, routing: Routing) -> Route<'g> {
        let experts = self.width;
        let chosen = routing.chosen;
        assert!((1..=experts).contains(&chosen), "{chosen} of {experts} experts");
        assert!(routing.groups.is_none_or(|groups| groups.suit(experts, chosen)), "{:?}", routing.groups);
        for weight in [&routing.bias, &routing.expert_scales].into_iter().flatten() {
            assert_vector(weight, experts);
        }
        let op = Op::Route { logits: self.id, fixed: fixed.map(|fixed| fixed.id), routing };
        Route { value: self.then(op, 2 * chosen), experts }
    }

    /// `weight` holds one expert's rows after another's. The result has a head for each chosen expert.
    pub fn routed_matmul(self, route: Route<'g>, weight: &Weight) -> Self {
        let experts = route.experts;
        let chosen = route.chosen();
        route.value.assert_shape(2 * chosen, self.rows);
        assert!(weight.rows().is_multiple_of(experts), "{experts} experts in {weight:?}");
        assert!([1, chosen].map(|runs| runs * weight.columns()).contains(&self.width), "{weight:?}");
        let op = Op::RoutedMatmul {
            x: self.input_of(weight).id,
            route: route.value.id,
            weight: weight.clone(),
            experts,
        };
        let matmul = self.then(op, chosen * weight.rows() / experts).heads(chosen);
        match weight.factors() {
            [] => matmul,
            [factor] => matmul * *factor,
            factors => {
                let scales = Weight::encode("factors", BlockType::F32, [1, experts], factors);
                matmul.same_shape(Op::ExpertScale { x: matmul.id, route: route.value.id, scales })
            }
        }
    }

    /// Adds each chosen expert's row of `biases` to its result, if there are any.
    pub fn expert_bias(self, route: Route<'g>, biases: Option<&Weight>) -> Self {
        let Some(biases) = biases else { return self };
        assert_eq!(biases.rows(), route.experts, "{biases:?}");
        self.assert_shape(route.chosen() * biases.columns(), route.value.rows);
        self.same_shape(Op::ExpertBias { x: self.id, route: route.value.id, biases: biases.clone() })
    }

    /// Sums the chosen experts' results by their shares.
    pub fn combine(self, route: Route<'g>) -> Self {
        self.mix_by(route.value, route.chosen()..2 * route.chosen())
    }

    /// Cuts the row and the weight's rows into `groups`, and multiplies each group by its own.
    pub fn grouped_matmul(self, groups: usize, weight: &Weight) -> Self {
        self.assert_shape(groups * weight.columns(), Rows::All);
        self.routed_matmul(self.builder.each_group(groups), weight).heads(1)
    }
}

impl Builder {
    /// The route on which each of a row's `groups` has the matrix of its own number.
    pub fn each_group(&self, groups: usize) -> Route<'_> {
        let each_in_turn: Vec<f32> = (0..groups).map(|group| group as f32).chain(vec![1.0; groups]).collect();
        let table = Weight::encode("groups", BlockType::F32, [1, 2 * groups], &each_in_turn);
        Route { value: self.look_up(&table, Key::Phase), experts: groups }
    }
}
