//! What a block may take and return.

use burn::tensor::Tensor;
use smolder_layers::backend::Var;

/// Float tensors, and tuples, vectors and options of them. A block's closure can capture whatever
/// else it needs, such as masks and indices.
pub trait Values: Sized {
    /// All but the tensors: lengths, and which options are set.
    #[doc(hidden)]
    type Layout: Send + 'static;
    #[doc(hidden)]
    fn flatten(self, list: &mut Vec<Var>) -> Self::Layout;
    #[doc(hidden)]
    fn restore(layout: &Self::Layout, list: &mut dyn Iterator<Item = Var>) -> Self;
}

pub(super) fn flatten<V: Values>(values: V) -> (V::Layout, Vec<Var>) {
    let mut list = Vec::new();
    (values.flatten(&mut list), list)
}

pub(super) fn restore<V: Values>(layout: &V::Layout, list: Vec<Var>) -> V {
    V::restore(layout, &mut list.into_iter())
}

impl<const D: usize> Values for Tensor<D> {
    type Layout = ();

    fn flatten(self, list: &mut Vec<Var>) {
        list.push(self.into());
    }

    fn restore((): &(), list: &mut dyn Iterator<Item = Var>) -> Self {
        list.next()
            .expect("the list is as long as its layout")
            .into_tensor()
    }
}

impl<V: Values> Values for Vec<V> {
    type Layout = Vec<V::Layout>;

    fn flatten(self, list: &mut Vec<Var>) -> Self::Layout {
        self.into_iter().map(|item| item.flatten(list)).collect()
    }

    fn restore(layout: &Self::Layout, list: &mut dyn Iterator<Item = Var>) -> Self {
        layout.iter().map(|item| V::restore(item, list)).collect()
    }
}

impl<V: Values> Values for Option<V> {
    type Layout = Option<V::Layout>;

    fn flatten(self, list: &mut Vec<Var>) -> Self::Layout {
        self.map(|item| item.flatten(list))
    }

    fn restore(layout: &Self::Layout, list: &mut dyn Iterator<Item = Var>) -> Self {
        layout.as_ref().map(|item| V::restore(item, list))
    }
}

macro_rules! tuple {
    ($($name:ident $index:tt),*) => {
        #[allow(unused_variables, clippy::unused_unit, reason = "the empty tuple")]
        impl<$($name: Values),*> Values for ($($name,)*) {
            type Layout = ($($name::Layout,)*);

            fn flatten(self, list: &mut Vec<Var>) -> Self::Layout {
                ($(self.$index.flatten(list),)*)
            }

            fn restore(layout: &Self::Layout, list: &mut dyn Iterator<Item = Var>) -> Self {
                ($($name::restore(&layout.$index, list),)*)
            }
        }
    };
}
tuple!();
tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
tuple!(A 0, B 1, C 2, D 3);
