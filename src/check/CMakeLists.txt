tonic_layer(check
  SOURCES attention_cases.cpp checklist.cpp delta_net_cases.cpp equalities.cpp judge.cpp library_cases.cpp
          product_cases.cpp rig.cpp routing_cases.cpp row_cases.cpp
  USES backend_ref model)
