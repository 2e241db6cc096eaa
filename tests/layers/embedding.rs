use smolder_layers::{Embedding, add};

use super::{compare, indices};
use crate::support::on_each_path;

#[test]
fn repeated_and_absent_tokens() {
    on_each_path(|target| {
        for (tokens, features, [batch, length]) in
            [(11, 64, [3, 70]), (1003, 13, [2, 301]), (5, 8, [1, 1])]
        {
            // A second reader, as with tied weights, adds to the first one's gradient.
            for readers in [1.0, 2.0] {
                compare(
                    target,
                    &format!("embedding read {readers} times"),
                    &[&[tokens, features]],
                    |a| {
                        let embedding = Embedding { weight: a.param() };
                        let read =
                            || embedding.forward(indices(tokens, [batch, length], &target.device));
                        if readers > 1.0 {
                            add(read(), read())
                        } else {
                            read()
                        }
                    },
                    |a| {
                        let table = a.tensor::<2>();
                        let rows = indices(tokens, [batch * length], &table.device());
                        table.select(0, rows).reshape([batch, length, features]) * readers
                    },
                );
            }
        }
    });
}
