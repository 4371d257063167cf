"""What runs inside the user's script under `stepbench estimate`.

- `startup` turns on the simulated GPU when the script imports torch, and patches each later library.
- `weights` and `downloads` keep pretrained weights from being read or fetched.
- `sizes` and `scan` find a data loader's largest batches, and `feed` gives them to the script.
- `session` follows the training, and ends the script once it has seen enough. `frameworks`, `pending` and
  `unreached` see to it that evaluation is among that, and `later_changes` says what may still come. They read
  `own_code`.
- `typical` chooses the batches to time, `updates` records their operators, `mean_step` weights those, and
  `timing` gives the row its prediction.
- `boosted` puts the script under `boost`, with the engine of `boosted_engine`.
- `phases` labels the allocations, and `answer` turns them into the row.
"""
